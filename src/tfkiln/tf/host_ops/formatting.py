"""Between numbers and text, and printing."""

import itertools
import math
import re
import sys
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from tfkiln.errors import InvalidError, UnsupportedError
from tfkiln.ir import Array, DType, Op
from tfkiln.tf.host_ops.arrays import each, objects
from tfkiln.tf.host_ops.environment import Environment
from tfkiln.tf.host_ops.registry import host_op, like_first, scalar

_STANDARD_ERROR = (b"stderr", b"log(info)", b"log(warning)", b"log(error)")
_NEEDS_ESCAPE = re.compile(rb"""[\0-\x1f\x7f"'\\]""")
_ESCAPES = {b"\n": b"\\n", b"\r": b"\\r", b"\t": b"\\t", b'"': b'\\"', b"'": b"\\'", b"\\": b"\\\\"}


@host_op("AsString", shapes=like_first)
def as_string(x: Array, *, T: DType, precision: int, scientific: bool, shortest: bool, width: int, fill: bytes) -> Any:
    if T.kind == "bool":
        return np.where(x, b"true", b"false")
    letter = (
        b"d" if T.is_integer else b"s" if T.kind == "string" else b"g" if shortest else b"e" if scientific else b"f"
    )
    form = (
        b"%" + fill + (b"%d" % width if width >= 0 else b"") + (b".%d" % precision if precision >= 0 else b"") + letter
    )
    if T.is_complex:
        return each(lambda z: b"(%s,%s)" % (form % z.real, form % z.imag), x)
    texts = objects(map(form.__mod__, x.ravel().tolist())).reshape(x.shape)
    if fill == b"0" and T.is_float:  # C pads inf and nan with spaces.
        return np.where(np.isfinite(x), texts, each(lambda text: text.replace(b"0", b"").rjust(width), texts))
    return texts


def _parse_float(text: str, dtype: DType) -> float:
    if "x" in text.lower():
        return float.fromhex(text)
    number = float(text)
    # Rounding to float64 can land halfway between two float32s. The digits then say which one is nearer.
    if dtype.bits == 32 and math.frexp(number)[0] * 2**25 % 2 == 1 and (exact := Decimal(text)) != number:
        return math.nextafter(number, math.inf if exact > number else -math.inf)
    return number


def parse_number(text: bytes, dtype: DType) -> float:
    try:
        if b"_" in text:  # Python would take it for a separator of digits.
            raise ValueError
        if dtype.is_float:
            return _parse_float(text.decode("ascii"), dtype)
        if dtype.lowest <= (number := int(text)) <= dtype.highest:
            return number
    except ValueError:
        pass
    raise InvalidError(f"{text!r} is not a number of type {dtype}")


@host_op("StringToNumber", shapes=like_first)
def to_number(x: Array, *, out_type: DType) -> Array:
    with np.errstate(over="ignore"):
        return each(lambda text: parse_number(text, out_type), x, out_type.numpy)


def _element(item: Any) -> bytes:
    if isinstance(item, bytes):
        return b'"%s"' % _NEEDS_ESCAPE.sub(lambda c: _ESCAPES.get(c[0], b"\\%03o" % ord(c[0])), item)
    if isinstance(item, bool | int):
        return b"%d" % item
    if not isinstance(item, float):
        return b"?"
    return b"%g" % item


def _shortest(x: Array) -> Array:
    """Each element as text. A float gets few digits if they identify it, and otherwise all that it could need."""
    if x.dtype not in (np.float32, np.float64):
        return each(_element, x.astype(object))
    few, many = (b"%.6g", b"%.9g") if x.dtype == np.float32 else (b"%.15g", b"%.17g")
    return each(lambda item: few % item if type(item)(float(few % item)) == item else many % item, x)


def _summary(x: Array, edge: int, depth: int = 0) -> bytes:
    """Nested brackets, with `edge` entries from each end of each axis."""
    if x.ndim == 1 and (edge < 0 or len(x) <= 2 * edge):
        return b"[" + b" ".join(_shortest(x)) + b"]"
    shown = range(len(x)) if edge < 0 or len(x) <= 2 * edge else [*range(edge), None, *range(len(x) - edge, len(x))]
    if x.ndim == 1:
        return b"[" + b" ".join(b"..." if at is None else _shortest(x[at, ...]).item() for at in shown) + b"]"
    parts = (b"..." if at is None else _summary(x[at], edge, depth + 1) for at in shown)
    return b"[" + (b"\n" * (x.ndim - 1) + b" " * (depth + 1)).join(parts) + b"]"


def _described(x: Array, edge: int) -> bytes:
    if x.ndim:
        return _summary(x, edge) if x.size else b"[]"
    return bytes(_shortest(x).item())


@host_op("StringFormat", shapes=scalar)
def string_format(inputs: Sequence[Array], *, template: bytes, placeholder: bytes, summarize: int) -> bytes:
    texts = [*(_described(x, summarize) for x in inputs), b""]
    return b"".join(itertools.chain(*zip(template.split(placeholder), texts, strict=True)))


@host_op("PrintV2", shapes=scalar)
def print_text(text: Array, *, output_stream: bytes, end: bytes) -> None:
    if output_stream != b"stdout" and output_stream not in _STANDARD_ERROR:
        raise UnsupportedError("the model prints to a file, and a model may write none.", "Have it print to stderr.")
    stream = sys.stdout if output_stream == b"stdout" else sys.stderr
    print((text.item() + end).decode(errors="replace"), end="", file=stream, flush=True)


@host_op("Print", shapes=like_first)
def print_and_pass(
    x: Array, data: Sequence[Array], *, message: bytes, first_n: int, summarize: int, op: Op, host: Environment
) -> Array:
    if first_n < 0 or next(host.resource(op, itertools.count)) < first_n:
        heads = [(item.ravel()[: summarize if summarize >= 0 else None], item.size) for item in data]
        texts = [b"[%s%s]" % (b" ".join(_shortest(head)), b"..." if head.size < size else b"") for head, size in heads]
        print((message + b"".join(texts)).decode(errors="replace"), file=sys.stderr)
    return x
