"""What a back end is known not to do. Each excuse names exactly what happens, so it fails once that changes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Refuses:
    """The model is refused for exactly these op types, for want of `dtype`. Its other outputs must still be right."""

    ops: str
    dtype: str

    @property
    def kinds(self):
        return set(self.ops.split())

    def __str__(self):
        return f"no {self.dtype} kernel"


@dataclass(frozen=True)
class FailsToRun:
    """Call number `call` raises a RuntimeError that matches `message`. The other calls must be right."""

    call: int
    message: str


def tflite_refuses(ops, dtype="float64"):
    return {"tflite": Refuses(ops, dtype)}


def litert_fails(call, message):
    """Only open shapes have further calls."""
    return {"tflite open": FailsToRun(call, message)}
