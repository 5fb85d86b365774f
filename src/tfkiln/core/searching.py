"""Binary search in sorted rows."""

from tfkiln.core.control import while_loop
from tfkiln.core.elementwise import select
from tfkiln.core.indexing import gather
from tfkiln.core.reductions import reduce
from tfkiln.core.tensor import Tensor
from tfkiln.ir.dtypes import I32

_FEW_ENOUGH_TO_COMPARE = 32


def insertion_points(rows: Tensor, values: Tensor, after_equal: bool) -> Tensor:
    """Where each value would go in its sorted row, as int32. A vector of `rows` serves all the values."""
    b, length, batch_dims = rows.builder, rows.shape[-1], rows.rank - 1

    def precedes(element: Tensor, value: Tensor) -> Tensor:
        return ~(value < element) if after_equal else element < value

    if isinstance(length, int) and length <= _FEW_ENOUGH_TO_COMPARE:
        before = precedes(rows[:, None] if batch_dims else rows, values[..., None])
        return reduce(before.astype(I32), "sum", [-1])

    def halve(span: Tensor, points: Tensor) -> list[Tensor]:
        """`span` positions are still possible, from `points` on."""
        further = points + span / 2
        passed = precedes(gather(rows, further - 1, -1, batch_dims), values)
        return [span - span / 2, select(passed, further, points)]

    initial = [b.from_dims(length + 1), b.zeros(values.shape, I32)]
    points: Tensor = while_loop(b, lambda span, _: span > 1, halve, initial)[1]
    return points
