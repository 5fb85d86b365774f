"""Random core programs that mix views, updates in place, loops and branches, to stress a back end's memory."""

import random

from tfkiln import core
from tfkiln.ir.dtypes import F32, I32


class ProgramGenerator:
    """Every value in its pool is a float32 matrix of one shape, so that any step can follow any other."""

    def __init__(self, b, seed, pool, index, depth=0):
        self.b, self.random, self.pool, self.index, self.depth = b, random.Random(seed), list(pool), index, depth

    def run(self, steps, results):
        moves = [getattr(self, name) for name in sorted(dir(self)) if name.startswith("move_")]
        for _ in range(steps):
            self.pool += self.random.choice(moves)(self.pick(), self.pick())
        return [self.pick() for _ in range(results)]

    def pick(self):
        return self.random.choice(self.pool[-self.random.choice([2, 4, 100]) :])

    def nested(self, results):
        """A function that builds the same steps however often it is traced."""
        seed, steps, outer = self.random.random(), self.random.randrange(5), list(self.pool)
        return lambda index, *more: ProgramGenerator(self.b, seed, [*outer, *more], index, self.depth + 1).run(
            steps, results
        )

    def move_arithmetic(self, x, y):
        return [self.random.choice([lambda: core.tanh(x - y), lambda: core.select(x < y, x, y * 0.5)])()]

    def move_reverse(self, x, y):
        return [core.reverse(x, [self.random.randrange(2)])]

    def move_scramble(self, x, y):
        return [core.reshape(core.transpose(x, [1, 0]) + 1, y.shape)]

    def move_flatten(self, x, y):
        return [core.reshape(core.flatten(x + y[:1]) * core.flatten(y), x.shape) * 0.25]

    def move_rotate(self, x, y):
        return [core.conform(core.concat([x[:, 1:], -y[:, :1]], 1), x.shape)]

    def move_pad(self, x, y):
        return [core.pad_along(x[1:], 0, 1, 0, 0.5)]

    def move_reduce(self, x, y):
        return [core.reduce(x, self.random.choice(["max", "min"]), [self.random.randrange(2)], keepdims=True) - y]

    def move_product(self, x, y):
        return [core.tanh(core.matmul(core.matmul(x, y, transpose_y=True), x) * 0.05)]

    def move_update(self, x, y):
        axis = self.random.randrange(2)
        part = core.dynamic_slice(y, [self.index + 1], [1], [axis])
        return [core.dynamic_update_slice(x, self.random.choice([part, part + 1]), [self.index], [axis])]

    def move_scatter(self, x, y):
        rows = self.b.iota(2, I32) * self.index
        return [core.scatter(x, rows, core.gather(y, rows + 1), self.random.choice(["set", "add"]))]

    def move_collect(self, x, y):
        def step(i, rows, joined):
            written = core.dynamic_update_slice(core.grow(rows, i + 1), y[:1] + i.astype(F32), [i])
            return [written, core.concat([joined, written[:1]], 0)]

        rows, joined = core.for_loop(self.b, 4, step, [x[:1], x])
        return [core.conform(joined[4:], x.shape) + rows[3:4]]

    def move_loop(self, x, y):
        if self.depth > 1:
            return []
        return core.for_loop(self.b, self.random.choice([0, 3, self.index]), self.nested(3), [x, y, self.pick()])

    def move_branch(self, x, y):
        if self.depth > 1:
            return []
        then, otherwise = self.nested(2), self.nested(2)
        return core.branch(core.equal(self.index & 1, 0), lambda: then(self.index), lambda: otherwise(self.index))


def random_program(seed, steps=14):
    """A program of two matrices of one shape, and an int32 scalar."""
    return lambda b, x, y, index: ProgramGenerator(b, seed, [x, core.conform(y, x.shape)], index).run(steps, 4)
