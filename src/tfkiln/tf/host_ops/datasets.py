"""`tf.data`: a dataset is a way to start a Python iterator over its elements. These are its sources and its ends."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tfkiln.errors import InvalidError
from tfkiln.ir import Array, DType, Op, SymbolRef
from tfkiln.locks import new_lock
from tfkiln.tf.host_ops.arrays import held, unstacked
from tfkiln.tf.host_ops.environment import Environment
from tfkiln.tf.host_ops.registry import declared, host_op, scalar

Element: TypeAlias = Sequence[Array]
INFINITE, UNKNOWN = -1, -2
_F = TypeVar("_F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Dataset:
    """`size` is what TensorFlow knows of the number of elements without reading them."""

    elements: Callable[[], Iterable[Element]]
    size: int = UNKNOWN


class EndOfSequenceError(InvalidError):
    """An iterator has no more elements. Inside a generator's function, this ends the generator."""


def dataset_op(*kinds: str) -> Callable[[_F], _F]:
    return host_op(*kinds, shapes=scalar)


def closure(host: Environment, function: SymbolRef, captured: Sequence[Array]) -> Callable[[Element], Element]:
    values = list(map(held, captured))
    return lambda element: host.call(function, *element, *values)


def listed(elements: Sequence[Element]) -> Dataset:
    return Dataset(lambda: elements, len(elements))


@dataset_op("TensorDataset")
def single(parts: Element) -> Dataset:
    return listed([list(map(held, parts))])


@dataset_op("ListDataset")
def several(parts: Element, *, output_types: Sequence[DType]) -> Dataset:
    width = len(output_types)
    return listed([list(map(held, parts[at : at + width])) for at in range(0, len(parts), width)])


def slices_of(parts: Element) -> Iterator[Element]:
    if len({part.shape[:1] for part in parts}) != 1 or not parts[0].ndim:
        raise InvalidError(f"cannot slice shapes {[list(part.shape) for part in parts]} together")
    return zip(*map(unstacked, parts), strict=True)


@dataset_op("TensorSliceDataset")
def slices(parts: Element) -> Dataset:
    kept = list(map(held, parts))
    slices_of(kept)
    return Dataset(lambda: slices_of(kept), len(kept[0]))


@dataset_op("RangeDataset")
def numbers(start: Array, stop: Array, step: Array, *, output_types: Sequence[DType]) -> Dataset:
    values, dtype = range(start, stop, step), output_types[0].numpy
    size = INFINITE if stop == np.iinfo(np.int64).max else len(values)
    return Dataset(lambda: ([np.array(value).astype(dtype)] for value in values), size)


@dataset_op("GeneratorDataset")
def generated(
    *captured: Element, init_func: SymbolRef, next_func: SymbolRef, finalize_func: SymbolRef, host: Environment
) -> Dataset:
    start, step, finish = map(closure, [host] * 3, (init_func, next_func, finalize_func), captured)

    def elements() -> Iterator[Element]:
        state = start(())
        try:
            while True:
                yield step(state)
        except EndOfSequenceError:
            return
        finally:
            finish(state)

    return Dataset(elements)


@host_op("DatasetCardinality", shapes=scalar)
def cardinality(dataset: Array) -> Any:
    return dataset.item().size


@host_op("ReduceDataset", shapes=declared)
def reduce(dataset: Array, state: Element, captured: Element, *, f: SymbolRef, host: Environment) -> Element:
    for element in dataset.item().elements():
        state = host.call(f, *state, *element, *captured)
    return state


@host_op("DatasetToSingleElement", shapes=declared)
def only_element(dataset: Array) -> Element:
    elements: list[Element] = list(itertools.islice(dataset.item().elements(), 2))
    if len(elements) != 1:
        raise InvalidError(f"the dataset has {'more than one element' if elements else 'no elements'}")
    return elements[0]


class Cursor:
    """An iterator resource."""

    def __init__(self, dataset: Dataset | None = None) -> None:
        self._elements = iter(dataset.elements()) if dataset else None
        self._lock = new_lock()

    def start(self, dataset: Dataset) -> None:
        with self._lock:
            self._elements = iter(dataset.elements())

    def advance(self) -> Element | None:
        with self._lock:
            if self._elements is None:
                raise InvalidError("the iterator has not been initialised. Feed its outputs instead, with --input")
            return next(self._elements, None)


@dataset_op("Iterator", "IteratorV2", "AnonymousIterator", "AnonymousIteratorV3")
def iterator(*, op: Op, host: Environment) -> Cursor:
    return host.resource(op, Cursor)


@dataset_op("AnonymousIteratorV2")
def iterator_and_deleter() -> tuple[Cursor, None]:
    return Cursor(), None


@dataset_op("OneShotIterator")
def one_shot(*, dataset_factory: SymbolRef, op: Op, host: Environment) -> Cursor:
    return host.resource(op, lambda: Cursor(host.call(dataset_factory)[0].item()))


@dataset_op("MakeIterator")
def start(dataset: Array, cursor: Array) -> None:
    cursor.item().start(dataset.item())


@dataset_op("DeleteIterator", "DummySeedGenerator", "DummyMemoryCache", "DummyIterationCounter")
def nothing(*_: Array) -> None:
    """These ops do nothing: Python frees an iterator by itself, and the dummy resources carry no information."""


@host_op("IteratorGetNext", "IteratorGetNextSync", shapes=declared)
def get_next(cursor: Array) -> Element:
    element: Element | None = cursor.item().advance()
    if element is None:
        raise EndOfSequenceError("the iterator has reached the end of its dataset")
    return element


@host_op("IteratorGetNextAsOptional", shapes=None)
def get_next_if_any(cursor: Array) -> Dataset:
    """On the host, an optional is a dataset of one element or none."""
    element = cursor.item().advance()
    return listed([] if element is None else [element])


@host_op("OptionalHasValue", shapes=None)
def has_value(optional: Array) -> Any:
    return optional.item().size


host_op("OptionalGetValue", shapes=None)(only_element)
