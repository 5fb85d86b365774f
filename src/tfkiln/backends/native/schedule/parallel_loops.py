"""Runs independent loops of one kind, such as the two directions of an RNN, side by side.

A thread then keeps one loop's weights in its cache, and the threads meet once instead of in every iteration.
"""

from tfkiln.backends.native import vocabulary
from tfkiln.backends.native.text.calls import calls_text
from tfkiln.ir import Block, Function, Op, Region, Role, Value
from tfkiln.ir.dependencies import symbols_used, values_used
from tfkiln.passes.partition.host_calls import HOST_CALL

_LARGEST_FOR_ONE_THREAD = 1 << 20


def pair_loops(function: Function) -> None:
    """Have independent loops of one kind, such as the two directions of an RNN, run side by side."""
    if any(op.name == HOST_CALL for op in function.walk()):  # Those may change tables and queues, in their order.
        return
    loops = [op for op in function.body if op.role is Role.LOOP and not op.binds and not calls_text(op)]
    while loops:
        first = loops.pop(0)
        for second in loops:
            if _kernels(first) and _kernels(first) == _kernels(second) and _bring_together(first, second):
                loops.remove(second)
                _enclose([first, second])
                break


def _kernels(loop: Op) -> list[object]:
    """Loops that are unlike may be of unlike length, and the longer is then better off with all the threads."""
    return [(op.attrs["call"].function, op.result.type) for op in loop.walk() if "call" in op.attrs]


def _bring_together(first: Op, second: Op) -> bool:
    """Move `first` down to `second`, and what needs it further still. Says whether `second` allows that."""
    waiting, symbols, op = {first: None}, set[str](), first.next
    while op is not None:
        if any(value.op in waiting for value in values_used(op)) or (symbols and symbols_used(op) & symbols):
            waiting[op] = None
            symbols.update(op.binds)
        if op is second:
            break
        op = op.next
    if op is None or second in waiting:
        return False
    after = second.next
    for moved in waiting:
        second.block.insert(moved, second if moved is first else after)
    return True


def _enclose(loops: list[Op]) -> None:
    weights = (value.constant for value in values_used(loops[0]))
    is_small = sum(array.nbytes for array in weights if array is not None) <= _LARGEST_FOR_ONE_THREAD
    regions = [Region(Block()) for _ in loops]
    holder = Op(vocabulary.SIDE_BY_SIDE, attrs={"is_small": is_small}, regions=regions, location=loops[0].location)
    loops[0].block.insert(holder, loops[0])
    for loop, block in zip(loops, holder.blocks, strict=True):
        kept = [result for result in loop.results if result.users]
        # Nests refer to these very values, so the holder takes them and the loop gets new ones.
        places = [result.index for result in kept]
        loop.results = [Value(result.type, loop) for result in loop.results]
        block.insert(loop)
        block.insert(Op("core.yield", [loop.results[place] for place in places]))
        holder.results += kept
        for result in kept:
            result.owner = holder
