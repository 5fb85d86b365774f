"""TensorFlow Serving's protocol buffers, and the errors that a client sees."""

from enum import IntEnum
from typing import Any

from tfkiln.errors import Error
from tfkiln.formats.protos import add_message_types, message_class

add_message_types("serving_types.pb")


def message(name: str) -> Any:
    return message_class(f"serving.{name}")


class Code(IntEnum):
    """gRPC's status codes."""

    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    RESOURCE_EXHAUSTED = 8
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14


class RequestError(Error):
    """Any other `Error` that a request meets counts as an invalid argument."""

    def __init__(self, code: Code, text: str) -> None:
        super().__init__(text)
        self.code = code
