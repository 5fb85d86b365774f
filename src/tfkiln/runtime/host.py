"""The host: runs the `tf.*` ops that stay in a core function, and holds their resources."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from tfkiln.backends.reference.interpreter import Interpreter, Kernel
from tfkiln.core import Builder, Tensor
from tfkiln.errors import InvalidError
from tfkiln.ir import OPEN, Array, Block, Function, Module, Op, Region, SymbolRef, TensorType
from tfkiln.passes.partition.host_calls import CALLBACK, HOST_CALL
from tfkiln.passes.randomness import fresh_seed, seed_randomness
from tfkiln.runtime.callbacks import Callbacks
from tfkiln.runtime.decoding_ahead import DECODE_AHEAD, DecoderAhead
from tfkiln.tf.host_ops.environment import Environment
from tfkiln.tf.host_ops.registry import all_host_ops
from tfkiln.tf.lowering import all_lowerings, plain

Compile: TypeAlias = Callable[[str, Sequence[TensorType]], Kernel]
"""From a function's name and the types of its arguments to something that runs it."""


class Host(Environment):
    """One for each compiled object. `module` is at the tf stage, and has the functions that host ops name."""

    def __init__(
        self, module: Module, compile: Compile | None = None, allow_read: str | Path | Iterable[str | Path] = ()
    ) -> None:
        super().__init__(module, [allow_read] if isinstance(allow_read, str | Path) else allow_read)
        self._compile = compile
        self._callbacks = Callbacks()
        self._functions: dict[tuple[object, ...], Kernel] = {}

    def kernel(self, op: Op) -> Kernel:
        if op.name == CALLBACK:
            return self._callbacks.opening(op, self.kernel)
        if op.name == HOST_CALL:
            return self._callbacks.answering(op)
        if op.name == DECODE_AHEAD:
            return DecoderAhead(self.kernel(op.attrs["decoder"]), op.attrs["ahead"])
        if host_op := all_host_ops().get(op.kind):
            return host_op.kernel(op, self)
        return lambda *operands: lower_and_run(op, operands)

    def call(self, function: SymbolRef, *arguments: Array) -> Sequence[Array]:
        """A function is compiled when it is first called, once for each choice of ranks."""
        key = function.name, *[argument.ndim for argument in arguments]
        if key not in self._functions:
            assert self._compile is not None
            pairs = zip(self.module.functions[function.name].arguments, arguments, strict=True)
            types = [TensorType(plain(value.type.dtype), (OPEN,) * array.ndim) for value, array in pairs]
            self._functions[key] = self._compile(function.name, types)
        return self._functions[key](*[np.asarray(argument, order="C") for argument in arguments])


def lower_and_run(op: Op, operands: Sequence[Array]) -> list[Array]:
    """Run an op whose lowering had to wait for the ranks or the values of its operands."""
    b = Builder(Function(op.kind, Region(Block())), eager=True)
    b.location = op.location
    try:
        results = all_lowerings()[op.kind](b, op, [b.constant(operand) for operand in operands])
    except InvalidError as error:
        raise InvalidError(f"{op.location}: {error}") from None
    b.insert("func.return", [result for result in results[: len(op.results)] if isinstance(result, Tensor)])
    seeds = [fresh_seed()] if seed_randomness(b.function) else []
    return Interpreter(b.function)(*seeds)
