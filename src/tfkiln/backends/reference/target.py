"""The reference back end, which compiles nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tfkiln.backends.target import Backend, Executable, HostKernels

if TYPE_CHECKING:
    from tfkiln.ir import Function
    from tfkiln.passes.partition import Partition


class Reference(Backend):
    key = "reference"

    def partition(self, function: Function) -> Partition:
        from tfkiln.ir import Role
        from tfkiln.passes.partition import Partition

        ops = [op for op in function.walk() if op.role not in (Role.CONSTANT, Role.TERMINATOR)]
        return Partition(on_host=dict.fromkeys(ops, "the reference back end interprets every op"))

    def compile(self, function: Function, host: HostKernels) -> Executable:
        from tfkiln.backends.reference.interpreter import Interpreter

        return Executable(Interpreter(function, host), self.partition(function).host_ops)
