"""The steps of a `tf.data` pipeline. Those that TensorFlow may run in parallel keep their deterministic order."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tfkiln.errors import InvalidError, UnsupportedError
from tfkiln.ir import Array, Op, SymbolRef
from tfkiln.tf.host_ops.arrays import held, padded_stack
from tfkiln.tf.host_ops.datasets import INFINITE, UNKNOWN, Dataset, Element, closure, dataset_op, listed, slices_of
from tfkiln.tf.host_ops.environment import Environment


def _step(source: Array, transform: Callable[[Iterable[Element]], Iterable[Element]], size: int = UNKNOWN) -> Dataset:
    dataset: Dataset = source.item()
    return Dataset(lambda: transform(dataset.elements()), size)


def _resized(source: Array, rule: Callable[[int], int]) -> int:
    size: int = source.item().size
    return rule(size) if size >= 0 else size


def _positive(number: Array, what: str) -> int:
    if number <= 0:
        raise InvalidError(f"{what} must be positive, but is {number}")
    return int(number)


@dataset_op("PrefetchDataset", "OptionsDataset", "ModelDataset", "FinalizeDataset", "RewriteDataset")
@dataset_op("OptimizeDataset", "OptimizeDatasetV2", "MaxIntraOpParallelismDataset", "PrivateThreadPoolDataset")
def unchanged(source: Array, *_: Array) -> Array:
    return source


@dataset_op("MapDataset", "ParallelMapDataset", "ParallelMapDatasetV2")
def mapped(
    source: Array, captured: Element, *_: Array, f: SymbolRef, preserve_cardinality: bool = True, host: Environment
) -> Dataset:
    apply = closure(host, f, captured)
    return _step(source, lambda elements: map(apply, elements), source.item().size if preserve_cardinality else UNKNOWN)


@dataset_op("FilterDataset", "ParallelFilterDataset")
def filtered(source: Array, captured: Element, *_: Array, predicate: SymbolRef, host: Environment) -> Dataset:
    holds = closure(host, predicate, captured)
    return _step(source, lambda elements: filter(lambda element: holds(element)[0], elements))


@dataset_op("TakeWhileDataset")
def taken_while(source: Array, captured: Element, *, predicate: SymbolRef, host: Environment) -> Dataset:
    holds = closure(host, predicate, captured)
    return _step(source, lambda elements: itertools.takewhile(lambda element: holds(element)[0], elements))


@dataset_op("ScanDataset")
def scanned(source: Array, initial: Element, captured: Element, *, f: SymbolRef, host: Environment) -> Dataset:
    apply, start = closure(host, f, captured), list(map(held, initial))

    def scan(elements: Iterable[Element]) -> Iterator[Element]:
        state: Element = start
        for element in elements:
            results = apply([*state, *element])
            state = results[: len(start)]
            yield results[len(start) :]

    return _step(source, scan, source.item().size)


def _interleave(streams: Iterator[Iterator[Element]], cycle_length: int, block_length: int) -> Iterator[Element]:
    """A stream that has ended is skipped, and its place is filled when the cycle next comes to it."""
    slots: list[Iterator[Element] | None] = [None] * cycle_length
    for place in itertools.cycle(range(cycle_length)):
        stream = slots[place] = slots[place] or next(streams, None)
        if stream is None and not any(slots):
            return
        given = 0
        for given, element in enumerate(itertools.islice(stream or (), block_length), 1):  # noqa: B007
            yield element
        if given < block_length:
            slots[place] = None


@dataset_op("FlatMapDataset", "InterleaveDataset")
@dataset_op("ParallelInterleaveDatasetV2", "ParallelInterleaveDatasetV3", "ParallelInterleaveDatasetV4")
def interleaved(source: Array, captured: Element, *lengths: Array, f: SymbolRef, host: Environment) -> Dataset:
    apply = closure(host, f, captured)
    cycle, block = lengths[:2] or (np.array(1), np.array(1))
    cycle_length = (os.cpu_count() or 1) if cycle == -1 else _positive(cycle, "the cycle length")
    block_length = _positive(block, "the block length")

    def interleave(elements: Iterable[Element]) -> Iterator[Element]:
        streams = (iter(apply(element)[0].item().elements()) for element in elements)
        return _interleave(streams, cycle_length, block_length)

    return _step(source, interleave)


@dataset_op("ZipDataset")
def zipped(sources: Sequence[Array]) -> Dataset:
    datasets: list[Dataset] = [source.item() for source in sources]

    def elements() -> Iterator[Element]:
        together = zip(*(dataset.elements() for dataset in datasets), strict=False)
        return (list(itertools.chain(*parts)) for parts in together)

    return Dataset(elements, min((dataset.size for dataset in datasets if dataset.size != INFINITE), default=INFINITE))


@dataset_op("ConcatenateDataset")
def concatenated(*sources: Array) -> Dataset:
    datasets: list[Dataset] = [source.item() for source in sources]
    sizes = [dataset.size for dataset in datasets]
    size = INFINITE if INFINITE in sizes else UNKNOWN if UNKNOWN in sizes else sum(sizes)
    return Dataset(lambda: (element for dataset in datasets for element in dataset.elements()), size)


@dataset_op("DirectedInterleaveDataset")
def chosen(selector: Array, sources: Sequence[Array], *, stop_on_empty_dataset: bool) -> Dataset:
    datasets: list[Dataset] = [source.item() for source in sources]

    def choose(choices: Iterable[Element]) -> Iterator[Element]:
        streams, ended = [iter(dataset.elements()) for dataset in datasets], set()
        for (choice,) in choices:
            if not 0 <= choice < len(streams):
                raise InvalidError(f"cannot choose dataset {choice} of {len(streams)}")
            if (element := next(streams[choice], None)) is not None:
                yield element
                continue
            ended.add(int(choice))
            if stop_on_empty_dataset or len(ended) == len(streams):
                return

    return _step(selector, choose, INFINITE if all(dataset.size == INFINITE for dataset in datasets) else UNKNOWN)


@dataset_op("AssertCardinalityDataset")
def of_known_size(source: Array, size: Array) -> Dataset:
    expected = int(size)

    def counted(elements: Iterable[Element]) -> Iterator[Element]:
        count = 0
        for count, element in enumerate(elements, 1):
            if 0 <= expected < count:
                raise InvalidError(f"the dataset has more than the {expected} elements that it declares")
            yield element
        if count != expected:
            raise InvalidError(f"the dataset has {count} elements, not the {expected} that it declares")

    return _step(source, counted, expected)


@dataset_op("RepeatDataset")
def repeated(source: Array, times: Array) -> Dataset:
    dataset: Dataset = source.item()
    count = int(times)

    def elements() -> Iterator[Element]:
        for _ in itertools.count() if count < 0 else range(count):
            element = None
            for element in dataset.elements():
                yield element
            if element is None and count < 0:
                return

    if count == 0 or dataset.size == 0:
        return listed([])
    return Dataset(elements, INFINITE if count < 0 else dataset.size * (count if dataset.size > 0 else 1))


@dataset_op("TakeDataset")
def taken(source: Array, count: Array) -> Any:
    limit, size = int(count), source.item().size
    if limit < 0:
        return source
    return _step(
        source, lambda elements: itertools.islice(elements, limit), limit if size == INFINITE else min(size, limit)
    )


@dataset_op("SkipDataset")
def skipped(source: Array, count: Array) -> Dataset:
    start = int(count)
    if start < 0:
        return _step(source, lambda _: iter(()), _resized(source, lambda _: 0))
    return _step(
        source, lambda rest: itertools.islice(rest, start, None), _resized(source, lambda n: max(n - start, 0))
    )


@dataset_op("ShardDataset")
def sharded(source: Array, count: Array, index: Array) -> Dataset:
    step, start = _positive(count, "the number of shards"), int(index)
    size = _resized(source, lambda size: len(range(start, size, step)))
    return _step(source, lambda elements: itertools.islice(elements, start, None, step), size)


def _batches(source: Array, size: Array, drop: Sequence[Array], join: Callable[[int, Element], Array]) -> Dataset:
    """`join` takes the number of a component, and that component of each element."""
    wanted = _positive(size, "the batch size")
    fewest = wanted if any(drop) else 1

    def batch(elements: Iterable[Element]) -> Iterator[Element]:
        stream = iter(elements)
        while len(group := list(itertools.islice(stream, wanted))) >= fewest:
            yield list(itertools.starmap(join, enumerate(zip(*group, strict=True))))

    return _step(source, batch, _resized(source, lambda count: (count + wanted - fewest) // wanted))


@dataset_op("BatchDataset", "BatchDatasetV2", "ParallelBatchDataset")
def batched(source: Array, size: Array, *options: Array) -> Dataset:
    return _batches(source, size, options[-1:], lambda _, parts: np.stack(parts))


@dataset_op("MapAndBatchDataset")
def mapped_and_batched(
    source: Array, captured: Element, size: Array, _: Array, drop: Array, *, f: SymbolRef, host: Environment
) -> Dataset:
    return batched(np.array(mapped(source, captured, f=f, host=host)), size, drop)


@dataset_op("PaddedBatchDataset", "PaddedBatchDatasetV2")
def padded(source: Array, size: Array, shapes: Element, fills: Element, *drop: Array) -> Dataset:
    sizes, values = [shape.tolist() for shape in shapes], list(map(held, fills))
    return _batches(source, size, drop, lambda index, parts: padded_stack(parts, sizes[index], values[index]))


@dataset_op("UnbatchDataset")
def unbatched(source: Array, *, op: Op) -> Dataset:
    """The size is known only where the step before declares how many rows a batch has."""
    before = op.operands[0].op
    shapes = before.attrs.get("output_shapes", ()) if before and len(before.results) == 1 else ()
    rows = next((shape.dims[0] for shape in shapes if shape.dims and isinstance(shape.dims[0], int)), 0)
    size = _resized(source, lambda count: count * rows if rows else UNKNOWN)
    return _step(source, lambda elements: itertools.chain.from_iterable(map(slices_of, elements)), size)


@dataset_op("WindowDataset")
def windowed(source: Array, size: Array, shift: Array, stride: Array, drop: Array) -> Dataset:
    every, hop = _positive(stride, "the stride"), _positive(shift, "the shift")
    span = (_positive(size, "the window size") - 1) * every + 1
    fewest = span if drop else 1

    def windows(elements: Iterable[Element]) -> Iterator[Element]:
        stream, buffer = iter(elements), deque[Element]()
        while True:
            buffer.extend(itertools.islice(stream, span - len(buffer)))
            if len(buffer) < fewest:
                return
            columns = zip(*itertools.islice(buffer, 0, None, every), strict=True)
            yield [np.array(listed([[part] for part in column])) for column in columns]
            for _ in range(hop):
                buffer.popleft() if buffer else next(stream, None)

    return _step(source, windows, _resized(source, lambda count: len(range(0, count - fewest + 1, hop))))


@dataset_op("GroupByWindowDataset")
def grouped(
    source: Array,
    *captured: Element,
    key_func: SymbolRef,
    reduce_func: SymbolRef,
    window_size_func: SymbolRef,
    host: Environment,
) -> Dataset:
    key_of, reduce, size_of = map(closure, [host] * 3, (key_func, reduce_func, window_size_func), captured)

    def group(elements: Iterable[Element]) -> Iterator[Element]:
        groups: dict[int, list[Element]] = {}

        def flushed(key: int) -> Iterable[Element]:
            reduced: Dataset = reduce([np.array(key, np.int64), np.array(listed(groups.pop(key)))])[0].item()
            return reduced.elements()

        for element in elements:
            (key,) = key_of(element)
            groups.setdefault(int(key), []).append(element)
            if len(groups[int(key)]) == _positive(size_of([key])[0], "the window size"):
                yield from flushed(int(key))
        for left in sorted(groups):
            yield from flushed(left)

    return _step(source, group)


@dataset_op("UniqueDataset")
def distinct(source: Array) -> Dataset:
    def first_sightings(elements: Iterable[Element]) -> Iterator[Element]:
        seen = set()
        for element in elements:
            if (key := tuple(element[0].ravel().tolist())) not in seen:
                seen.add(key)
                yield element

    return _step(source, first_sightings)


@dataset_op("CacheDataset", "CacheDatasetV2")
def cached(source: Array, filename: Array, *_: Array) -> Dataset:
    if filename.item():
        raise UnsupportedError("the dataset is cached in a file, and a model may write none.", "Cache it in memory.")
    dataset: Dataset = source.item()
    finished: list[list[Element]] = []

    def record() -> Iterator[Element]:
        seen = []
        for element in dataset.elements():
            seen.append(element)
            yield element
        finished.append(seen)

    return Dataset(lambda: finished[0] if finished else record(), dataset.size)
