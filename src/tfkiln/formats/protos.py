"""TensorFlow's message types and op signatures, in a private pool, so that TensorFlow itself can be imported too."""

from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from tfkiln.errors import Error

LARGEST_FILE_BYTES = 1 << 31
"""The format's own limit for one message."""


def _data(name: str) -> bytes:
    return resources.files("tfkiln.formats").joinpath(name).read_bytes()


@cache
def _pool() -> descriptor_pool.DescriptorPool:
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(_data("message_types.pb")).file:
        pool.Add(file)
    return pool


def add_message_types(name: str) -> None:
    """Those in another of this package's files, which may use TensorFlow's."""
    for file in descriptor_pb2.FileDescriptorSet.FromString(_data(name)).file:
        _pool().Add(file)


@cache
def message_class(name: str) -> Any:
    """The class of a message in the package `tensorflow`: "GraphDef", "SavedModel", "TensorProto", "Example"..."""
    descriptor = _pool().FindMessageTypeByName(f"tensorflow.{name}")
    return message_factory.GetMessageClass(descriptor)


@cache
def op_registry() -> dict[str, Any]:
    """The `OpDef` of every op that TensorFlow registers, by name."""
    return {op.name: op for op in message_class("OpList").FromString(_data("op_signatures.pb")).op}


def read_bytes(path: Path, count: int = -1) -> bytes:
    """A model's file, or its first `count` bytes, unless it is plainly not the real thing."""
    try:
        if count < 0 and path.stat().st_size >= LARGEST_FILE_BYTES:
            raise Error(f"{path} is over 2 GiB, the limit for a graph. Keep the weights in a SavedModel's variables.")
        with path.open("rb") as file:
            data = file.read(count)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}.") from error
    if not data:
        raise Error(f"{path} is empty. Copy or download it again.")
    if data.startswith(b"version https://git-lfs"):
        raise Error(f"{path} is a Git LFS pointer, not the file itself. Fetch it with: git lfs pull")
    return data


def parse_binary(name: str, data: bytes) -> Any | None:
    """The message of this type that `data` holds, if it does."""
    try:
        return message_class(name).FromString(data)
    except DecodeError:
        return None


def parse_text(name: str, text: str) -> Any:
    """Fields from a later TensorFlow are skipped, as they are in the binary form."""
    from google.protobuf import text_format

    try:
        return text_format.Parse(text, message_class(name)(), allow_unknown_field=True, descriptor_pool=_pool())
    except (text_format.ParseError, ValueError, RecursionError) as error:
        raise Error(str(error)[:200]) from error
