"""Seeded inputs that a model accepts, for when the user gives none."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from tfkiln.errors import Error, InvalidError
from tfkiln.ir import Array, Dim, TensorType
from tfkiln.ir.dtypes import BOOL, STRING

Feed: TypeAlias = dict[str, Array]
Floats: TypeAlias = Callable[[np.random.Generator, list[int]], Array]

FLOATS: list[Floats] = [
    lambda generator, shape: generator.normal(size=shape),
    lambda generator, shape: generator.uniform(0.05, 0.95, shape),
    lambda generator, shape: generator.uniform(1, 255, shape),
    lambda generator, shape: generator.uniform(-255, -1, shape),
    lambda generator, shape: generator.uniform(0, 2, shape).round(),
]
"""Kinds of values, for the models that want probabilities, pixels or counts."""
# The size of an open first axis, and of any other open one. The later pairs are for models that refuse the earlier,
# or give nothing for them.
_SIZES = ((1, 32), (3, 17), (2, 48), (1, 1), (4, 4), (1, 224), (1, 1024), (2, 16_000), (1024, 32), (16_000, 32))
_MOST_ELEMENTS = 1 << 16
"""For the last pairs, which are for sound."""
_LONGEST_ALWAYS_TRIED = 224
_INTEGER_LIMITS = (50, 8, 2)
_WORDS = np.array([b"the", b"kiln", b"is still hot", b"", b"42"], object)


def accepted_feeds(types: Mapping[str, TensorType], call: Callable[[Feed], Any], seed: int) -> Iterator[Feed]:
    """Feeds of several shapes, each of which `call` took without an error. They give finite outputs where any does."""
    if unranked := [name for name, type in types.items() if type.dims is None]:
        raise Error(f"the rank of {unranked[0]!r} is unknown. Give it with --shape, or give inputs with --feed.")
    generator, refusals, poor, found = np.random.default_rng(seed), [], [], False
    has_floats = any(type.dtype.is_float or type.dtype.is_complex for type in types.values())

    def attempt(sizes: tuple[int, int], floats: Floats) -> tuple[float, Feed] | None:
        for limit in _INTEGER_LIMITS:
            feed = _feed(types, sizes, limit, floats, generator)
            try:
                return worth_of(call(feed)), feed
            except InvalidError as error:
                refusals.append(error)
        return None

    for sizes in _SIZES:
        if max(sizes) > _LONGEST_ALWAYS_TRIED and (found or not 1 < _elements(types, sizes) <= _MOST_ELEMENTS):
            continue
        best = None
        for floats in FLOATS if has_floats else FLOATS[:1]:
            if (tried := attempt(sizes, floats)) and (best is None or tried[0] > best[0]):
                best = tried
            if best and best[0] == 1:
                break
        if best and best[0] > 0.5:
            found = True
            yield best[1]
        elif best:
            poor.append(best)
    if not found and not poor:
        raise Error(f"the model refuses made-up inputs ({refusals[0]}). Give real ones with --feed.")
    yield from (feed for _, feed in sorted(poor, key=lambda tried: -tried[0]))


def _elements(types: Mapping[str, TensorType], sizes: tuple[int, int]) -> int:
    """In the open axes of the input that has most."""
    opened = ([sizes[axis > 0] for axis, dim in enumerate(t.shape) if not isinstance(dim, int)] for t in types.values())
    return max(map(math.prod, opened), default=0)


def worth_of(outputs: Mapping[str, Array]) -> float:
    """From 0 to 1: how much comparing these would say. NaN says nothing, and an output of zeros little."""

    def worth(y: Array) -> float:
        if y.dtype.kind in "biuO" or not y.size:
            return float(y.size > 0)
        return float(np.mean(~np.isnan(y) & (y != np.inf))) * (1 if y.any() else 0.5)

    return float(np.mean([worth(y) for y in outputs.values()] or [1]))


def _feed(
    types: Mapping[str, TensorType], sizes: tuple[int, int], limit: int, floats: Floats, generator: np.random.Generator
) -> Feed:
    chosen: dict[Dim, int] = {}
    feed = {}
    for name, type in types.items():
        shape = [
            dim if isinstance(dim, int) else chosen.setdefault(dim, sizes[axis > 0])
            for axis, dim in enumerate(type.shape)
        ]
        if type.dtype == STRING:
            values = generator.choice(_WORDS, shape)
        elif type.dtype == BOOL or type.dtype.is_integer:
            values = generator.integers(0, 2 if type.dtype == BOOL else limit, shape)
        else:
            values = floats(generator, shape) + (1j * floats(generator, shape) if type.dtype.is_complex else 0)
        feed[name] = np.asarray(values, type.dtype.numpy)
    return feed
