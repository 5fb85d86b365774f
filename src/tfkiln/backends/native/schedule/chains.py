"""Runs a reduction and the nests that need its result a few rows at a time, while those rows are in the cache.

This is what makes a softmax, a norm or the gradient of either one pass over memory, however it is spelt. What the
stages hand one another stays on the stack, or waits in the rows of the result that it is about to become.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tfkiln.backends.native.schedule.costs import Machine, bytes_each, typical
from tfkiln.backends.native.schedule.merging import align, gather_nests, is_product, replace_members, used_elsewhere
from tfkiln.backends.native.schedule.nest_ops import sole_nest, updates_of
from tfkiln.backends.native.schedule.nests import Access, Chain, Nest, Position, dense_strides, moving_loops
from tfkiln.ir import Block, Dim, Op, Value
from tfkiln.ir.dims import product

_MOST_STAGES = 8
_FEW_ROWS, _LONG_ROW = 4, 1 << 16
_NARROWEST_TILE, _WIDEST_TILE, _MOST_ROWS = 64, 256, 16
"""The first two count rows that lie in the lanes of vectors, and the last counts rows that are vectors themselves."""


def chain_nests(block: Block, machine: Machine, may_reorder: bool) -> None:
    for op in block:
        if (nest := sole_nest(op)) and _can_lead(nest, machine):
            _chain_later_nests(op, nest, machine, may_reorder)


def _can_lead(nest: Nest, machine: Machine) -> bool:
    """A few long rows are better shared among the threads, and a tile of long columns would not stay in the cache."""
    if not nest.folds or not nest.loads or nest.is_scan or is_product(nest):
        return False
    rows, length = product(nest.extents[: nest.kept]), product(nest.extents[nest.kept :])
    if reduces_columns(nest):
        is_contiguous = _main_load(nest).strides[nest.kept - 1] == 1
        return is_contiguous and isinstance(length, int) and length * _NARROWEST_TILE * 16 <= machine.level_2_bytes
    is_long = not isinstance(length, int) or length > _LONG_ROW
    return not (isinstance(rows, int) and rows < _FEW_ROWS and is_long)


def _main_load(nest: Nest) -> Position:
    positions = (position for _, position in nest.loads)
    return max(positions, key=lambda at: len(moving_loops(at)), default=Position(0, dense_strides(nest.extents)))


def reduces_columns(nest: Nest) -> bool:
    """Whether the elements that one result comes from lie among those of its neighbours."""
    strides = [abs(typical(stride)) for stride in _main_load(nest).strides]
    return nest.kept > 0 and 0 < strides[nest.kept - 1] < max(strides[nest.kept :])


def _chain_later_nests(seed: Op, first: Nest, machine: Machine, may_reorder: bool) -> None:
    stages, shared = [first], first.kept

    def admit(later: Nest, _: bool) -> bool:
        touched = {value for stage in stages for value, _ in stage.accesses}
        if len(stages) == _MOST_STAGES or is_product(later) or touched.isdisjoint(value for value, _ in later.loads):
            return False
        aligned = align(later, stages, shared)
        if aligned is None or not all(_reads_its_own_row(aligned, stage, shared) for stage in stages):
            return False
        if aligned.folds and reduces_columns(aligned) and not reduces_columns(first):
            return False
        # A stage with far more to do than the first may need more threads than there are rows.
        if typical(product(aligned.extents)) > 4 * typical(product(first.extents)):
            return False
        stages.append(aligned)
        return True

    members, waiting = gather_nests(seed, admit, may_reorder)
    if sum(len(stage.extents) > shared for stage in stages) > 1:
        results = [result for op in members for result in op.results]
        needed = used_elsewhere(members)
        internal = [result for result in results if result not in needed]
        outputs = [result for result in results if result in needed and result not in updates_of(members)]
        replace_members(members, waiting, _chain(stages, shared, internal, outputs, machine))


def _reads_its_own_row(reader: Nest, writer: Nest, shared: int) -> bool:
    """Whether `reader` loads only what `writer` stored in the same iteration of the shared loops."""
    for value, stored in (store.access for store in writer.stores):
        for loaded in (position for other, position in reader.loads if other is value):
            if loaded.strides[:shared] != stored.strides[:shared]:
                return False
            # A load stays within its tensor, so if rows are the tensor's leading axes it cannot leave its row.
            if not (_is_row_major(writer, stored) or _follows(reader, loaded, writer, stored, shared)):
                return False
    return True


def _is_row_major(nest: Nest, position: Position) -> bool:
    loops = moving_loops(position)
    return tuple(position.strides[loop] for loop in loops) == dense_strides([nest.extents[loop] for loop in loops])


def _inner_loops(nest: Nest, position: Position, shared: int) -> list[tuple[Dim, Dim]]:
    """The stride and the extent of each loop that is not shared and that moves `position`."""
    return [(position.strides[loop], nest.extents[loop]) for loop in moving_loops(position) if loop >= shared]


def _follows(reader: Nest, loaded: Position, writer: Nest, stored: Position, shared: int) -> bool:
    """Whether the load takes the elements in loops like those that stored them."""
    loops = _inner_loops(reader, loaded, shared)
    is_plain = loaded.offset == 0 and not loaded.rows and len(set(loops)) == len(loops)
    return is_plain and set(loops) <= set(_inner_loops(writer, stored, shared))


def _chain(
    stages: Sequence[Nest], shared: int, internal: Sequence[Value], outputs: Sequence[Value], machine: Machine
) -> Chain:
    for outer in reversed(range(shared - 1)):
        if all(stage.can_join(outer) for stage in stages):
            stages, shared = [stage.joined(outer) for stage in stages], shared - 1
    tile, rows_in_lanes = _choose_tile(stages, shared, machine)
    sizes = {value: _local_size(value, stages, shared) for value in internal}
    local: dict[Value, int] = {}
    room, free = machine.stack_bytes // 2, list(outputs)
    for value in sorted(internal, key=lambda value: sizes[value] or machine.stack_bytes):
        if (size := sizes[value]) and size * tile * bytes_each(value.type.dtype) <= room:
            local[value] = size * tile
            room -= size * tile * bytes_each(value.type.dtype)
            stages = _made_local(value, stages, shared, tile if rows_in_lanes else None)
        elif host := next((output for output in free if _can_wait_in(output, value, stages)), None):
            free.remove(host)
            stages = _renamed(stages, {value: host})
    return Chain(tuple(stage.coalesced(shared) for stage in stages), shared, tile, tuple(local.items()))


def _choose_tile(stages: Sequence[Nest], shared: int, machine: Machine) -> tuple[int, bool]:
    """How many rows fill half of the first cache, and whether vectors will run across rows and not along them."""
    lengths = [product(stage.extents[shared:]) for stage in stages]
    if shared == 0 or not all(isinstance(length, int) for length in lengths):
        return (_NARROWEST_TILE, True) if reduces_columns(stages[0]) else (1, False)
    longest = max(map(typical, lengths))
    in_rows = {
        value
        for stage in stages
        for value, position in stage.accesses
        if position.strides[shared - 1] != 0 and _inner_loops(stage, position, shared)
    }
    rows = machine.level_1_bytes // 2 // max(sum(longest * bytes_each(value.type.dtype) for value in in_rows), 1)
    if reduces_columns(stages[0]) or longest < machine.vector_bytes // 2:
        return min(max(rows - rows % _NARROWEST_TILE, _NARROWEST_TILE), _WIDEST_TILE), True
    return min(max(rows, 1), _MOST_ROWS), False


def _writer_of(value: Value, stages: Sequence[Nest]) -> tuple[int, Position]:
    stores = ((number, store.access) for number, stage in enumerate(stages) for store in stage.stores)
    return next((number, access.position) for number, access in stores if access.value is value)


def _local_size(value: Value, stages: Sequence[Nest], shared: int) -> int | None:
    """Its elements in each row, if that is a known number and its layout may be changed."""
    number, stored = _writer_of(value, stages)
    loads = ((stage, position) for stage in stages for other, position in stage.loads if other is value)
    size = product(extent for _, extent in _inner_loops(stages[number], stored, shared))
    is_regular = all(_follows(stage, loaded, stages[number], stored, shared) for stage, loaded in loads)
    return size if is_regular and isinstance(size, int) else None


def _made_local(value: Value, stages: Sequence[Nest], shared: int, tile: int | None) -> list[Nest]:
    """With a `tile`, its rows are innermost."""
    number, stored = _writer_of(value, stages)
    old_strides, extents = zip(*_inner_loops(stages[number], stored, shared), (0, tile or 1), strict=True)
    new_strides = dict(zip(old_strides, dense_strides(extents), strict=True)) | {0: 0}
    row = [*[0] * (shared - 1), 1 if tile else product(extents)][:shared]

    def moved(access: Access) -> Access:
        if access.value is not value:
            return access
        inner = (new_strides[stride] for stride in access.position.strides[shared:])
        return Access(value, replace(access.position, strides=(*row, *inner)))

    return [stage.with_accesses(moved) for stage in stages]


def _can_wait_in(output: Value, value: Value, stages: Sequence[Nest]) -> bool:
    """Whether the last stage to read `value` is a map that replaces each of its elements by one of `output`."""
    number, stored = _writer_of(output, stages)
    readers = [at for at, stage in enumerate(stages) if any(other is value for other, _ in stage.loads)]
    if output.type != value.type or not readers or readers[-1] != number or stages[number].folds:
        return False
    return all(position == stored for other, position in stages[number].loads if other is value)


def _renamed(stages: Sequence[Nest], values: Mapping[Value, Value]) -> list[Nest]:
    return [stage.with_accesses(lambda at: Access(values.get(at.value, at.value), at.position)) for stage in stages]
