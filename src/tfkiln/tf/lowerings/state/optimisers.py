"""The `ResourceApply*` optimisers. Each is one formula, which its sparse variant applies to one row after another."""

from collections.abc import Callable, Sequence
from typing import Any

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Op
from tfkiln.ir.dtypes import RESOURCE
from tfkiln.tf import vocabulary
from tfkiln.tf.lowerings.operands import check_indices, expect, ranked
from tfkiln.tf.lowerings.state import updates

Formula = Callable[..., Sequence[Tensor]]
"""From the dense op's inputs and boolean attributes to the new values of its variables."""


def optimiser(name: str) -> Callable[[Formula], Formula]:
    def register(formula: Formula) -> Formula:
        def step(inputs: Sequence[Tensor], op: Op) -> Sequence[Tensor]:
            return formula(*inputs, **{option: op.attrs[option] for option in formula.__kwdefaults__ or ()})

        @updates(f"ResourceApply{name}")
        def dense(b: Builder, *inputs: Tensor, op: Op) -> Sequence[Tensor]:
            slots, at = _roles(name)
            return step(_conformed(inputs, slots, at, inputs[0].shape), op)

        def sparse(b: Builder, *inputs: Tensor, op: Op) -> Sequence[Tensor]:
            return _row_by_row(lambda rows: step(rows, op), list(inputs), *_roles(name))

        updates(f"ResourceSparseApply{name}")(sparse)
        return formula

    return register


def _roles(name: str) -> tuple[int, int]:
    """How many of the inputs are variables, and which is the gradient."""
    schema = vocabulary.schema(f"ResourceApply{name}")
    assert schema
    at = next(index for index, argument in enumerate(schema.inputs) if argument.name in ("grad", "delta"))
    return sum(argument.dtype == RESOURCE for argument in schema.inputs), at


def _conformed(inputs: Sequence[Tensor], slots: int, at: int, gradient_shape: Any) -> list[Tensor]:
    shapes = [inputs[0].shape] * slots + [()] * (len(inputs) - slots)
    shapes[at] = gradient_shape
    return [core.conform(x, shape, "an optimiser's input") for x, shape in zip(inputs, shapes, strict=True)]


def _row_by_row(
    step: Callable[[list[Tensor]], Sequence[Tensor]], inputs: list[Tensor], slots: int, at: int
) -> list[Tensor]:
    """Applies the step to the rows in order, because a row that is named twice must take two steps."""
    indices, var = ranked(inputs.pop(at + 1), 1, "the indices"), inputs[0]
    expect(var.rank > 0, "a scalar variable has no rows to update")
    check_indices(indices, var.shape[0])
    inputs = _conformed(inputs, slots, at, (*indices.shape, *var.shape[1:]))

    def update(iteration: Tensor, *variables: Tensor) -> list[Tensor]:
        start = [core.gather(indices, iteration)]
        rows = [core.dynamic_slice(x, start, [1]) for x in variables] + inputs[slots:]
        rows[at] = core.dynamic_slice(inputs[at], [iteration], [1])
        return [core.dynamic_update_slice(x, row, start) for x, row in zip(variables, step(rows), strict=True)]

    return core.for_loop(var.builder, indices.size, update, inputs[:slots])


def _towards(average: Tensor, sample: Tensor, decay: Tensor) -> Tensor:
    return average + (sample - average) * (1 - decay)


def _shrunk(x: Tensor, amount: Tensor) -> Tensor:
    return core.sign(x) * core.maximum(abs(x) - amount, 0)


@optimiser("GradientDescent")
def gradient_descent(var: Tensor, rate: Tensor, grad: Tensor) -> list[Tensor]:
    return [var - grad * rate]


@optimiser("ProximalGradientDescent")
def proximal_descent(var: Tensor, rate: Tensor, l1: Tensor, l2: Tensor, grad: Tensor) -> list[Tensor]:
    return [_shrunk(var - grad * rate, rate * core.maximum(l1, 0)) / (1 + l2 * rate)]


@optimiser("Momentum")
def momentum(*inputs: Tensor, use_nesterov: bool = False) -> list[Tensor]:
    var, velocity, rate, grad, decay = inputs
    velocity = velocity * decay + grad
    return [var - (grad + velocity * decay if use_nesterov else velocity) * rate, velocity]


@optimiser("KerasMomentum")
def keras_momentum(*inputs: Tensor, use_nesterov: bool = False) -> list[Tensor]:
    var, velocity, rate, grad, decay = inputs
    velocity = velocity * decay - grad * rate
    return [var + (velocity * decay - grad * rate if use_nesterov else velocity), velocity]


@optimiser("Adagrad")
def adagrad(var: Tensor, squares: Tensor, rate: Tensor, grad: Tensor, *, update_slots: bool = True) -> list[Tensor]:
    squares = squares + grad * grad if update_slots else squares
    return [var - grad * rate * core.rsqrt(squares), squares]


@optimiser("AdagradV2")
def adagrad_v2(*inputs: Tensor, update_slots: bool = True) -> list[Tensor]:
    var, squares, rate, epsilon, grad = inputs
    squares = squares + grad * grad if update_slots else squares
    return [var - grad * rate / (core.sqrt(squares) + epsilon), squares]


@optimiser("ProximalAdagrad")
def proximal_adagrad(var: Tensor, squares: Tensor, rate: Tensor, l1: Tensor, l2: Tensor, grad: Tensor) -> list[Tensor]:
    squares = squares + grad * grad
    return [*proximal_descent(var, rate * core.rsqrt(squares), l1, l2, grad), squares]


@optimiser("AdagradDA")
def adagrad_dual_averaging(*inputs: Tensor) -> list[Tensor]:
    var, total, squares, grad, rate, l1, l2, step = inputs
    total, squares, step = total + grad, squares + grad * grad, step.astype(var.dtype)
    var = -rate * _shrunk(total, step * core.maximum(l1, 0)) / (l2 * step * rate + core.sqrt(squares))
    return [var, total, squares]


@optimiser("Adadelta")
def adadelta(*inputs: Tensor) -> list[Tensor]:
    var, squares, squared_steps, rate, decay, epsilon, grad = inputs
    squares = _towards(squares, grad * grad, decay)
    step = core.sqrt(squared_steps + epsilon) * core.rsqrt(squares + epsilon) * grad
    return [var - step * rate, squares, _towards(squared_steps, step * step, decay)]


@optimiser("RMSProp")
def rms_prop(*inputs: Tensor) -> list[Tensor]:
    var, squares, velocity, rate, decay, inertia, epsilon, grad = inputs
    squares = _towards(squares, grad * grad, decay)
    velocity = velocity * inertia + grad * rate / core.sqrt(squares + epsilon)
    return [var - velocity, squares, velocity]


@optimiser("CenteredRMSProp")
def centred_rms_prop(*inputs: Tensor) -> list[Tensor]:
    var, mean, squares, velocity, rate, decay, inertia, epsilon, grad = inputs
    mean, squares = _towards(mean, grad, decay), _towards(squares, grad * grad, decay)
    velocity = velocity * inertia + grad * rate / core.sqrt(squares - mean * mean + epsilon)
    return [var - velocity, mean, squares, velocity]


@optimiser("Adam")
def adam(*inputs: Tensor, use_nesterov: bool = False) -> list[Tensor]:
    var, m, v, beta1_power, beta2_power, rate, beta1, beta2, epsilon, grad = inputs
    m, v = _towards(m, grad, beta1), _towards(v, grad * grad, beta2)
    direction = _towards(m, grad, beta1) if use_nesterov else m
    rate = rate * core.sqrt(1 - beta2_power) / (1 - beta1_power)
    return [var - direction * rate / (core.sqrt(v) + epsilon), m, v]


@optimiser("AdamWithAmsgrad")
def amsgrad(*inputs: Tensor) -> list[Tensor]:
    var, m, v, largest, beta1_power, beta2_power, rate, beta1, beta2, epsilon, grad = inputs
    m, v = _towards(m, grad, beta1), _towards(v, grad * grad, beta2)
    largest = core.maximum(largest, v)
    rate = rate * core.sqrt(1 - beta2_power) / (1 - beta1_power)
    return [var - m * rate / (core.sqrt(largest) + epsilon), m, v, largest]


@optimiser("AdaMax")
def adamax(*inputs: Tensor) -> list[Tensor]:
    var, m, v, beta1_power, rate, beta1, beta2, epsilon, grad = inputs
    m, v = _towards(m, grad, beta1), core.maximum(v * beta2, abs(grad))
    return [var - rate / (1 - beta1_power) * (m / (v + epsilon)), m, v]


@optimiser("AddSign")
def add_sign(*inputs: Tensor) -> list[Tensor]:
    var, m, rate, alpha, sign_decay, beta, grad = inputs
    m = _towards(m, grad, beta)
    return [var - rate * (alpha + sign_decay * core.sign(grad) * core.sign(m)) * grad, m]


@optimiser("PowerSign")
def power_sign(*inputs: Tensor) -> list[Tensor]:
    var, m, rate, log_base, sign_decay, beta, grad = inputs
    m = _towards(m, grad, beta)
    return [var - rate * core.exp(log_base * sign_decay * core.sign(grad) * core.sign(m)) * grad, m]


@optimiser("FtrlV2")
def ftrl_v2(*inputs: Tensor, multiply_linear_by_lr: bool = False) -> list[Tensor]:
    var, squares, linear, grad, rate, l1, l2, shrinkage, power = inputs
    scale, divisor = (rate, 1) if multiply_linear_by_lr else (1, rate)
    before, squares = squares**-power, squares + grad * grad
    after = squares**-power
    linear = linear + (grad + 2 * shrinkage * var) * scale - (after - before) / divisor * var
    shrunk = -_shrunk(linear, l1 * scale) / (after / divisor + 2 * l2 * scale)
    return [core.select(abs(linear) > l1 * scale, shrunk, 0), squares, linear]


@optimiser("Ftrl")
def ftrl(*inputs: Tensor, multiply_linear_by_lr: bool = False) -> Sequence[Tensor]:
    *others, power = inputs
    no_shrinkage = power.builder.zeros((), power.dtype)
    return ftrl_v2(*others, no_shrinkage, power, multiply_linear_by_lr=multiply_linear_by_lr)
