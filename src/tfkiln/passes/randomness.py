"""Makes a function that draws random numbers pure, by giving it a seed."""

import itertools
import os
from collections.abc import Iterator

import numpy as np

from tfkiln.core import Builder, Tensor
from tfkiln.core.random import Philox, joined
from tfkiln.ir import Array, Block, Function, Op, Role, TensorType, Value
from tfkiln.ir.dtypes import U32, U64
from tfkiln.passes.loops.carried_values import carry, set_yielded
from tfkiln.rewrite.rules import fitted

_GOLDEN_RATIO = 0x9E3779B97F4A7C15
"""Its multiples lie far apart, so the streams of nested loops do not meet."""


def fresh_seed() -> Array:
    return np.frombuffer(os.urandom(16), np.uint32)


def seed_randomness(function: Function) -> bool:
    """Append a uint32[4] argument, and turn each `core.random` into Philox. Say whether there was any.

    Each op has a key of its own, and each iteration of a loop has a stream of its own.
    """
    if not any(map(_draws, function.body)):
        return False
    b = Builder(function, before=function.body.ops()[0])
    seed = b.wrap(function.body.add_argument(TensorType(U32, (4,))))
    key, stream = joined(seed[0], seed[1]), joined(seed[2], seed[3])
    _seed_block(function, function.body, key.value, stream.value, itertools.count())
    return True


def _draws(op: Op) -> bool:
    return any(inner.name == "core.random" for inner in op.walk())


def _seed_block(function: Function, block: Block, key: Value, stream: Value, sites: Iterator[int]) -> None:
    for op in filter(_draws, block.ops()):
        b = Builder(function, before=op)
        if not op.blocks:
            generator = Philox(b.wrap(key) + next(sites), b.constant(0, U64), b.wrap(stream))
            op.replace(fitted(op, [generator.sample(**op.attrs)]))
            continue
        streams = _count_iterations(op, b.wrap(stream)) if op.role is Role.LOOP else [stream] * len(op.blocks)
        for inner, its_stream in zip(op.blocks, streams, strict=True):
            _seed_block(function, inner, key, its_stream, sites)


def _count_iterations(loop: Op, outer: Tensor) -> list[Value]:
    """Make the loop carry a stream number that goes up in each iteration. Gives it in the condition and in the body."""
    in_condition, in_body, _ = carry(loop, (outer * _GOLDEN_RATIO).value)
    b = Builder(outer.builder.function, before=loop.blocks[1].terminator)
    set_yielded(loop, len(loop.operands) - 1, (b.wrap(in_body) + 1).value)
    return [in_condition, in_body]
