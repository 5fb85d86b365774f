"""What the passes that prepare loops for LiteRT share, and the two smallest of them."""

from collections.abc import Sequence

from tfkiln import core
from tfkiln.analysis.loops import is_in_range
from tfkiln.backends.tflite.lowering import MOVABLE
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Block, Function, Op
from tfkiln.ir.cloning import Cloner
from tfkiln.ir.dims import provably_le


def entering(loop: Op, block: Block, carried: Sequence[Tensor]) -> Cloner:
    """Copies ops of a loop's condition or body, with `carried` for its arguments."""
    pairs = list(zip(block.arguments, carried, strict=True))
    sizes = (pair for old, new in pairs for pair in zip(old.type.dims or (), new.type.dims or (), strict=True))
    varying = {str(old): new for old, new in sizes if str(old) in loop.binds}
    return Cloner({old: new.value for old, new in pairs}, varying, rebind_in=carried[0].builder.function)


def condition_of(loop: Op, carried: Sequence[Tensor]) -> Tensor:
    b, condition = carried[0].builder, loop.blocks[0]
    return b.wrap(entering(loop, condition, carried).inline(condition, b.block, b.before)[0])


def mark_safe_reads(function: Function) -> None:
    """Note the slices that need no clamping, while loops can still be analysed."""
    for op in function.walk():
        if op.name == "core.dynamic_slice" and op.operands[0].type.dtype in MOVABLE:
            x, *starts = op.operands
            windows = zip(starts, op.attrs["axes"], op.attrs["sizes"], strict=True)
            op.attrs["in_range"] = all(is_in_range(start, x.type.shape[axis] - size) for start, axis, size in windows)


def add_spare_rows(function: Function) -> None:
    """A body is prepared even if it never runs, and DYNAMIC_UPDATE_SLICE cannot be prepared on a list of no rows."""
    for loop in [op for op in function.walk() if op.name == "core.while"]:
        condition, body = loop.blocks
        for slot, rows in enumerate(body.arguments):
            write = body.yielded[slot].producer("core.dynamic_update_slice")
            if write is None or write.operands[0] is not rows or provably_le(1, height := rows.type.shape[0]):
                continue
            holders = condition.arguments[slot], rows, write.result
            others = [user for value in holders for user in value.users if user not in (write, body.terminator)]
            if str(height) in loop.binds or not all(
                op.attrs.get("axes") == (0,) and (op is write or op.kind == "dynamic_slice") for op in (write, *others)
            ):
                continue
            for op in (write, *others):
                _keep_off_the_spare_row(Builder(function, before=op), op)
            padded = core.pad_along(Builder(function, before=loop).wrap(loop.operands[slot]), 0, 0, 1)
            loop.set_operands(padded.value if at == slot else x for at, x in enumerate(loop.operands))
            result, users = loop.results[slot], list(loop.results[slot].users)
            for value in (*holders, result):
                value.type = padded.type
            trimmed = Builder(function, before=loop.next).wrap(result)[:height]
            for user in users:
                user.replace_operand(result, trimmed.value)


def _keep_off_the_spare_row(b: Builder, access: Op) -> None:
    rows, *update, start = b.operands(access)
    last = rows.shape[0] - (update[0].shape[0] if update else access.attrs["sizes"][0])
    if not access.attrs.get("in_range") and not is_in_range(start.value, last):
        access.set_operands([*access.operands[:-1], core.minimum(start, last).value])
