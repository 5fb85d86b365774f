"""Ops that check something at run time."""

from tfkiln.core import Builder, Lowered, Tensor
from tfkiln.ir.dtypes import STRING
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.numbers import is_finite
from tfkiln.tf.lowerings.operands import scalar


def _literal(text: str) -> str:
    """Escapes text from the model, so that a `{}` in it is not taken as a place to show a value."""
    return text.replace("{}", "{ }")


@lowers("Assert")
def assertion(b: Builder, condition: Tensor, data: list[Lowered]) -> None:
    """Constant text goes into the message, and scalars are shown, so that the check needs no strings when it runs."""
    words, shown = ["assertion failed:"], []
    for item in (item for item in data if isinstance(item, Tensor)):
        if item.dtype == STRING and item.constant is not None:
            words += [_literal(text.decode(errors="replace")) for text in item.constant.flat]
        elif item.dtype.is_numeric and item.type.dims == ():
            words.append("{}")
            shown.append(item)
    b.check(scalar(condition), " ".join(words), *shown)


@lowers("CheckNumerics", "CheckNumericsV2")
def check_numerics(b: Builder, x: Tensor, *, message: str) -> Tensor:
    b.check(is_finite(x), f"{_literal(message)}: the tensor holds NaN or infinity")
    return x
