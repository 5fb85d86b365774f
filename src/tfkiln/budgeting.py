"""Finds a form of a model that keeps to a memory budget on one target.

The forms are tried in an order that the budget has no say in, so the lowest budget that a refusal names is then met.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from tfkiln.analysis.bounds import Bounds
from tfkiln.analysis.memory import ORDERED, bytes_of, peak_bytes
from tfkiln.errors import BlockedError, Error, did_you_mean
from tfkiln.ir import Function, Module, Signature
from tfkiln.ir.cloning import clone_function, clone_module
from tfkiln.ir.dims import symbols_of
from tfkiln.passes.memory.rematerialisation import recompute, reorder
from tfkiln.passes.randomness import seed_randomness
from tfkiln.passes.simplify.dead_code import remove_dead_code
from tfkiln.runtime.executables import best_backend, plan

_STEP = 0.93
"""Each form aims at this share of the live bytes that the one before aimed at."""
_OUT_OF_REACH = 0.6
"""Aiming below this share of the lowest peak so far is given up."""
_SHARES = (1 / 16, 1)
"""How much of a function's work one value may cost to compute again. Dear values go only when cheap ones run out."""
_MOST_GROWTH = 4
"""A form may have this many times the ops of the first. Beyond that, much more work saves little."""


@dataclass(frozen=True)
class Budget:
    """`target` is a back end or a kind of file."""

    limit: int
    bounds: Mapping[str, int]
    target: str
    threads: int | None = None

    def fit(self, source: Module, to_core: Callable[[Module], Module]) -> Module:
        """The first form that fits, as core that must not be optimised again."""
        footprints = []
        for module in self._forms(source, to_core):
            footprints.append(self.footprint(module))
            if footprints[-1] <= self.limit:
                return module
        raise Error(
            f"this model cannot fit in {self.limit} bytes. The lowest budget that can be met is {min(footprints)}."
        )

    def footprint(self, module: Module) -> int:
        """Native code has a plan of its own. On other targets, the bytes that are live at once stand for it."""
        from tfkiln.backends import native

        target = best_backend() if self.target == "auto" else self.target
        if target == "c":
            return native.workspace_bytes(module, self.bounds)
        if target == "native":
            return sum(self._arenas(module.functions[each.function], each) for each in module.signatures.values())
        return self._peak(module)

    def _arenas(self, function: Function, signature: Signature) -> int:
        """Where host ops part a function, each cluster has an arena."""
        from tfkiln.backends import native

        function, threads = clone_function(function), self.threads or os.cpu_count() or 1
        seed_randomness(function)
        bounds = {**Bounds(function, signature.inputs, self.bounds).sizes, **self.bounds}
        return sum(
            native.arena_bytes(cluster, signature.inputs if cluster is function else (), bounds, threads)
            for cluster in plan(function, "native").clusters
        )

    def _forms(self, source: Module, to_core: Callable[[Module], Module]) -> Iterator[Module]:
        yield from self._tightening(to_core(source))
        if source.checkpointed:
            yield from self._tightening(to_core(source.checkpointed(self.bounds)))

    def _tightening(self, module: Module) -> Iterator[Module]:
        """`module` as it is, then reordered, then with more and more computed twice."""
        sizes = self._sizes(module)
        for function in sizes:
            function.attrs[ORDERED] = True
        yield module
        if sum(reorder(function.body, sizes[function]) for function in sizes):
            yield module
        inputs = max(sum(bytes_of(x, sizes[function]) for x in function.arguments) for function in sizes)
        most_ops = _MOST_GROWTH * len(list(module.walk()))
        met = peak = self._peak(module) - inputs
        for share in _SHARES:
            goal = met
            while (goal := int(min(goal, peak) * _STEP)) > peak * _OUT_OF_REACH:
                form = _recomputed(module, sizes, inputs + goal, share)
                if len(list(form.walk())) > most_ops:
                    break
                if (reached := self._peak(form) - inputs) < peak:
                    met, peak = goal, reached
                    yield form

    def _peak(self, module: Module) -> int:
        return max(peak_bytes(function.body, sizes) for function, sizes in self._sizes(module).items())

    def _sizes(self, module: Module) -> dict[Function, dict[str, int]]:
        """For each signature's function, the bound on each of its sizes."""
        entries = {module.functions[each.function]: each.inputs for each in module.signatures.values()}
        found = {function: Bounds(function, inputs, self.bounds) for function, inputs in entries.items()}
        names = {name for bounds in found.values() for name in bounds.names}
        for name in sorted(self.bounds.keys() - names):
            raise Error(f"there is no size {name!r} to bound.{did_you_mean(name, names)} Leave it out.")
        if blockers := [each for function, bounds in found.items() for each in bounds.blockers(_symbols(function))]:
            raise BlockedError("keeping to a memory budget", blockers)
        return {function: bounds.sizes for function, bounds in found.items()}


def _recomputed(module: Module, sizes: Mapping[Function, Mapping[str, int]], goal: int, share: float) -> Module:
    form = clone_module(module)
    for function, bounds in sizes.items():
        recompute(form.functions[function.name].body, goal, bounds, share)
        remove_dead_code(form.functions[function.name])
    return form


def _symbols(function: Function) -> set[str]:
    values = [*function.arguments, *(result for op in function.walk() for result in op.results)]
    if any(value.type.dims is None for value in values):
        raise Error("a memory budget needs the rank of every tensor. Give the inputs' shapes with --shape.")
    return symbols_of(dim for value in values for dim in value.type.shape)
