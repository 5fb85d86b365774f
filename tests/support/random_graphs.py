"""Random graphs of products, norms, attention, layouts and elementwise ops, and random schedules to run them with."""

import math
import random

import numpy as np

from tfkiln import core
from tfkiln.backends.native.schedule import planning
from tfkiln.backends.native.schedule.costs import Machine
from tfkiln.backends.native.schedule.schedules import (
    WIDEST_VECTOR_BYTES,
    Schedule,
    can_vectorise,
    lane_bytes,
    packed_rows,
)
from tfkiln.core import Builder, fourier
from tfkiln.core.resizing import resize
from tfkiln.core.windows import same_padding
from tfkiln.ir import Block, Function, Region, TensorType
from tfkiln.ir.dims import evaluate, min_dim, symbol
from tfkiln.ir.dtypes import F16, F32, F64, I8, I16, I32, I64, U8
from tfkiln.passes.simplify.dead_code import remove_dead_code

SIZES = [1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 33, 48, 70, 130]
LARGEST = 40_000


class Graph:
    """Values stay near 1 in size, and any step that jumps, such as a comparison, sees only the exact input.

    So two right computations agree closely, however they round. With `has_products` false, only loop nests run.
    """

    def __init__(self, seed, steps=7, has_products=True):
        self.seed, self.steps, self.has_products = seed, steps, has_products
        choose = random.Random(seed)
        shape = [LARGEST, 2]
        while math.prod(shape) > LARGEST // 4:
            shape = [choose.choice([*SIZES, 1100]) for _ in range(choose.choice([2, 3, 3, 4]))]
        self.sizes = {f"n{axis}": size for axis, size in enumerate(shape)}
        openness = choose.choice([0, 0.4, 1])
        self.shape = tuple(symbol(name) if choose.random() < openness else size for name, size in self.sizes.items())
        self.dtype = choose.choice([F32, F32, F32, F64])
        self.arguments = list(np.random.default_rng(seed).normal(size=(2, *shape)).astype(self.dtype.numpy))

    def smaller_arguments(self):
        """With other values for the open sizes."""
        choose, sizes = random.Random(self.seed), self.arguments[0].shape
        ends = (
            dim if isinstance(dim, int) else choose.randint(1, size)
            for dim, size in zip(self.shape, sizes, strict=True)
        )
        window = tuple(map(slice, ends))
        return [x[window] for x in self.arguments]

    def function(self):
        """A new one each time, since compiling takes it over."""
        self.random = random.Random(self.seed)
        self.b = b = Builder(Function("graph", Region(Block([TensorType(self.dtype, self.shape)] * 2))))
        self.exact = [b.wrap(argument) for argument in b.function.arguments]
        self.pool = list(self.exact)
        prefixes = ("step_", "product_") if self.has_products else ("step_",)
        steps = [getattr(self, name) for name in sorted(dir(self)) if name.startswith(prefixes)]
        while len(self.pool) < 2 + self.steps:
            made = self.random.choice(steps)(self.random.choice(self.pool[-self.random.choice([1, 1, 3]) :]))
            if made is not None and 0 < made.rank < 6 and self.count(made.size) <= LARGEST:
                self.pool.append(made)
        unused = [x for x in self.pool[2:] if not x.value.users or self.random.random() < 0.15]
        b.insert("func.return", unused or self.pool[-1:])
        remove_dead_code(b.function)
        return b.function

    def count(self, size):
        return evaluate(size, self.sizes)

    def axis(self, x):
        return self.random.choice([x.rank - 1, self.random.randrange(x.rank)])

    def axes(self, x):
        return sorted({self.axis(x) for _ in range(self.random.choice([1, 1, 2, 3]))})

    def weights(self, *shape):
        values = np.random.default_rng(self.random.randrange(1 << 30)).normal(size=shape)
        return self.b.constant(values / math.sqrt(math.prod(shape[:-1])), self.dtype)

    def like(self, x):
        """Another value, which broadcasts against `x`."""
        other = self.random.choice([y for y in self.pool if y.shape == x.shape] or [x])
        if self.random.random() < 0.5:
            return other
        return other[tuple(slice(0, 1) if self.random.random() < 0.5 else slice(None) for _ in x.shape)]

    def step_elementwise(self, x):
        y = self.like(x)
        forms = [
            lambda: (x + y) * 0.7,
            lambda: core.tanh(x * y),
            lambda: core.maximum(x, y) - 0.5,
            lambda: x / (1 + y * y),
            lambda: core.sin(x) * core.cos(y),
            lambda: core.log(1 + core.exp(-abs(x))) + core.logistic(y),
            lambda: core.gelu(x) - core.sqrt(1 + y * y),
            lambda: abs(core.make_complex(x, y) * core.make_complex(y, x)) * 0.1,
        ]
        return self.random.choice(forms)()

    def step_exact(self, _):
        """Integers, bools and 16-bit floats, where the smallest error would show."""
        x, y = self.exact
        dtype = self.random.choice([I8, U8, I16, I32, I64])
        whole, axis = (abs(x) * 20).astype(I32).astype(dtype), self.axis(x)
        forms = [
            lambda: core.reduce(whole * 3 + 1, self.random.choice(["sum", "max", "min"]), self.axes(x), True) & 7,
            lambda: core.cumulative(whole, "sum", axis) & 3,
            lambda: core.select(x < y, whole >> 4, whole % 3),
            lambda: core.reduce((x < y + 2) | (whole > 30), self.random.choice(["any", "all"]), self.axes(x), True),
            lambda: core.arg_reduce(self.random.choice([x, whole]), self.random.choice(["max", "min"]), axis) & 3,
            lambda: core.move_axis(whole, axis, 0) / 16,
            lambda: core.move_axis(x.astype(F32).astype(F16) * y.astype(F32).astype(F16), axis, 0),
            lambda: core.argsort(core.move_axis(self.random.choice([x, whole]), axis, -1)) & 3,
            lambda: core.top_k(x, min_dim(x.shape[-1], self.random.choice([1, 3, 20])))[0],
        ]
        return self.random.choice(forms)().astype(self.dtype)

    def step_transpose(self, x):
        return core.transpose(x, self.random.sample(range(x.rank), x.rank))

    def step_reshape(self, x):
        axis = self.random.randrange(x.rank)
        size = x.shape[axis]
        if isinstance(size, int) and (factors := [n for n in range(2, size) if size % n == 0]):
            factor = self.random.choice(factors)
            return core.reshape(x, (*x.shape[:axis], factor, size // factor, *x.shape[axis + 1 :]))
        return core.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis : axis + 2]), *x.shape[axis + 2 :]))

    def step_window(self, x):
        axis = self.axis(x)
        forms = [
            lambda: core.reverse(x, [axis]),
            lambda: x[(*[slice(None)] * axis, slice(None, None, self.random.choice([2, 3])))],
            lambda: core.pad_along(x, axis, self.random.randrange(3), self.random.randrange(3), 0.5),
            lambda: core.concat([x, core.broadcast_to(self.like(x), x.shape) * 0.5], axis),
            lambda: core.stack([x, -x, x * 0.5], axis + 1),
        ]
        return self.random.choice(forms)()

    def step_gather(self, x):
        axis = self.axis(x)
        picks = self.b.constant(self.random.choices(range(-1, self.count(x.shape[axis]) + 1), k=19), I32)
        rows = core.gather(x, picks, axis)
        if axis > 0 or self.random.random() < 0.3:
            return rows
        return core.scatter(x, core.reverse(picks, [0]), rows * 0.2, self.random.choice(["set", "add", "max"]))

    def step_reduce(self, x):
        axes, keep = self.axes(x), self.random.random() < 0.7
        if self.random.random() < 0.5:
            return core.mean(x * self.like(x), axes, keep)
        return core.tanh(core.reduce(x, self.random.choice(["max", "min"]), axes, keep))

    def step_scan(self, x):
        axis = self.axis(x)
        return core.cumulative(x, self.random.choice(["sum", "max"]), axis) / self.count(x.shape[axis])

    def step_norm(self, x):
        axes = self.axes(x)
        centred = x - core.mean(x, axes, True) if self.random.random() < 0.7 else x
        return centred * core.rsqrt(core.mean(centred * centred, axes, True) + 0.3) * core.tanh(self.like(x))

    def step_norm_gradient(self, x):
        axes, upstream = self.axes(x), core.tanh(core.broadcast_to(self.like(x), x.shape))
        normal = core.tanh(x - core.mean(x, axes, True))
        return upstream - core.mean(upstream, axes, True) - normal * core.mean(upstream * normal, axes, True)

    def step_softmax(self, x):
        axis = self.axis(x)
        along_last = self.random.choice([core.softmax, core.log_softmax, lambda x: core.normalize(x, 0.3)])
        return core.move_axis(along_last(core.move_axis(x, axis, -1)), -1, axis)

    def step_spectrum(self, x):
        if not isinstance(length := x.shape[-1], int):
            return None
        z = core.make_complex(x, core.broadcast_to(self.like(x), x.shape))
        forms = [
            lambda: abs(fourier.rfft(x)) / math.sqrt(length),
            lambda: core.imag(core.move_axis(fourier.fft(z), -1, 0)) / math.sqrt(length),
            lambda: fourier.irfft(fourier.rfft(x) * z[..., : length // 2 + 1], length),
        ]
        return self.random.choice(forms)()

    def step_image(self, x):
        if x.rank != 4:
            return None
        if self.random.random() < 0.5:
            size = (self.random.choice(SIZES[:10]), self.random.choice(SIZES[:10]))
            return resize(x, size, self.random.choice(["bilinear", "nearest"]), False, True)
        window, strides = (self.random.choice([2, 3]),) * 2, (self.random.choice([1, 2]),) * 2
        padding = same_padding(x.shape[1:-1], window, strides)
        return core.pool(x, self.random.choice(["max", "avg"]), window, strides, padding)

    def product_dense(self, x):
        if x.rank < 2 or not isinstance(x.shape[-1], int):
            return None
        columns = self.random.choice(SIZES)
        return core.matmul(x, self.weights(x.shape[-1], columns)) + self.weights(columns)

    def product_convolution(self, x):
        if x.rank not in (3, 4) or not isinstance(depth := x.shape[-1], int) or depth > 130:
            return None
        window, strides = ([self.random.choice(sizes)] * (x.rank - 2) for sizes in ([1, 2, 3, 3], [1, 1, 2]))
        groups = self.random.choice([1, 1, depth])
        kernel = self.weights(*window, depth // groups, depth if groups > 1 else self.random.choice(SIZES[:13]))
        return core.conv(x, kernel, strides, same_padding(x.shape[1:-1], window, strides), None, groups)

    def product_of_two(self, x):
        if x.rank < 2:
            return None
        flip = self.random.random() < 0.5
        depth = self.count(x.shape[-2 if flip else -1])
        return core.matmul(x, core.broadcast_to(self.like(x), x.shape), flip, not flip) / depth

    def product_attention(self, x):
        if x.rank < 3 or self.count(x.size * x.shape[-2] // x.shape[-1]) > 4 * LARGEST:
            return None
        keys, values = (core.broadcast_to(self.like(x), x.shape) for _ in range(2))
        scores = core.matmul(x, keys, transpose_y=True) / self.count(x.shape[-1])
        if self.random.random() < 0.5:
            places = self.b.iota(x.shape[-2], I32)
            scores = scores + core.select(places[:, None] < places, self.b.constant(-1e9, self.dtype), 0)
        return core.matmul(core.softmax(scores), values)


def schedule_at_random(monkeypatch, seed):
    """A third of the nests keep the planner's choice. The machine is random, and even tiny nests use every thread."""
    choose, cheapest = random.Random(seed), planning.cheapest_schedule

    def schedule(nest, spans, loops, machine):
        is_planned = choose.random() < 1 / 3
        return cheapest(nest, spans, loops, machine) if is_planned else _random_schedule(choose, nest, spans, loops)

    monkeypatch.setattr(planning, "cheapest_schedule", schedule)
    monkeypatch.setattr(planning, "memory_cycles_each", lambda nest: 1e4)
    monkeypatch.setattr(planning, "_SMALLEST_CUT", 0)
    monkeypatch.setattr("tfkiln.backends.native.schedule.partials._PART_ELEMENTS", choose.choice([1, 1 << 15]))
    monkeypatch.setattr("tfkiln.backends.native.schedule.partials._PART_TERMS", choose.choice([5, 128]))
    machine = Machine(
        choose.choice([16, 32, 64]), choose.choice([2 << 10, 48 << 10]), choose.choice([1 << 15, 1 << 21])
    )
    monkeypatch.setattr("tfkiln.backends.native.compiler.this_machine", lambda: machine)
    return machine


def _random_schedule(choose, nest, spans, loops):
    """Any that `Schedule` allows."""
    options = [loop for loop in (*loops, *nest.folded[-1:]) if can_vectorise(nest, loop)]
    vector = choose.choice([None, *options, *options, *options])
    if nest.scatter:
        return Schedule(tuple(loops), vector, peels=choose.random() < 0.5)
    unroll, block = {}, 0
    if nest.folds:
        unrollable = [*loops, *([] if nest.is_scan else nest.folded[-1:])]
        unroll = {
            loop: choose.choice([2, 3]) for loop in choose.sample(unrollable, min(len(unrollable), choose.randrange(3)))
        }
        block = choose.choice([0, 5, 64])
    tiled = choose.sample(loops, min(len(loops), choose.randrange(3)))
    tiled += [loop for loop in loops if block and (loop in unroll or loop == vector)]
    tiles = {loop: choose.choice([2, 5, 16]) for loop in tiled}
    if vector in tiles:
        tiles[vector] = choose.choice([1, 2]) * WIDEST_VECTOR_BYTES // lane_bytes(nest, vector)
    order, peels = tuple(choose.sample(loops, len(loops))), choose.random() < 0.5
    plain = Schedule(order, vector, tiles, unroll, block, (), peels)
    packable = [at for at in dict.fromkeys(nest.accesses) if (packed_rows(nest, spans, plain, at) or (0, 999))[1] < 200]
    return Schedule(order, vector, tiles, unroll, block, tuple(at for at in packable if choose.random() < 0.7), peels)
