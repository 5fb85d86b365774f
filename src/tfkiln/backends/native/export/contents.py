"""Compiles a module's signatures into one unit, and gathers the tables that the library's source lists."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from tfkiln.analysis.bounds import Bounds
from tfkiln.backends.native.bufferize.memory import ALIGNMENT, MemoryPlan, aligned, stored_bytes
from tfkiln.backends.native.codegen.elements import width_of
from tfkiln.backends.native.codegen.functions import write_function
from tfkiln.backends.native.codegen.unit import Unit
from tfkiln.backends.native.export.blockers import needed_initializer
from tfkiln.backends.native.export.interface import Entry, describe, identifiers
from tfkiln.backends.native.schedule.costs import Machine
from tfkiln.backends.native.select import scratch_floats
from tfkiln.backends.native.stages import lower
from tfkiln.backends.native.text.lowering import has_heap, lower_text
from tfkiln.errors import BlockedError, Blocker, Error, did_you_mean
from tfkiln.ir import Array, Function, Module, Signature, TensorType, Value
from tfkiln.ir.cloning import clone_function
from tfkiln.ir.dims import symbols_of

_TEXT_BYTES = "text_bytes"


@dataclass
class Variable:
    name: str
    type: TensorType
    saved: Array | None
    capacity: int = 0


@dataclass
class Routine:
    """`entry` is None for the initializer. `read` and `written` are places in the list of variables."""

    entry: Entry | None
    read: list[int]
    written: list[int]


@dataclass
class Contents:
    """`capacities` has the bytes of each slot, if memory is static."""

    unit: Unit = field(default_factory=Unit)
    routines: list[Routine] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)
    capacities: list[int] = field(default_factory=list)
    is_random: bool = False

    @property
    def most_axes(self) -> int:
        return max([1, *(len(variable.type.shape) for variable in self.variables)])

    @property
    def fixed_bytes(self) -> int:
        """A static workspace without its threads' scratch. instance.c asserts the shares of its structs."""
        structs = 2048 + ALIGNMENT * (self.unit.slot_count + 1) + len(self.variables) * (192 + 16 * self.most_axes)
        return structs + sum(self.capacities[1:]) + sum(variable.capacity for variable in self.variables)


def compile_module(module: Module, bounds: Mapping[str, int] | None, machine: Machine) -> Contents:
    """With `bounds`, memory is static."""
    contents, static = Contents(), _StaticMemory(bounds or {})
    named = zip(module.signatures.items(), identifiers(module.signatures, "signature"), strict=True)
    work: list[tuple[Signature, Entry | None]] = [
        (signature, describe(key, identifier, signature, module)) for (key, signature), identifier in named
    ]
    if initializer := needed_initializer(module):
        work.append((initializer, None))
    for number, (signature, entry) in enumerate(work):
        function = clone_function(module.functions[signature.function])
        read = _places(
            contents, module, zip(signature.reads, function.arguments[len(signature.inputs) :], strict=False)
        )
        written = _places(
            contents, module, zip(signature.writes, function.results[len(signature.outputs) :], strict=True)
        )
        contents.routines.append(Routine(entry, read, written))
        lower_text(function)  # It brings in sizes that need bounds.
        known = None if bounds is None else Bounds(function, signature.inputs, bounds)
        memory = lower(function, machine=machine)
        labels = [*map(repr, (*signature.inputs, *signature.reads)), "the seed"][: len(function.arguments)]
        write_function(contents.unit, f"kiln_routine_{number}", function, memory, labels)
        if known:
            static.add(known, function, memory, [contents.variables[place] for place in written])
    if bounds is not None:
        contents.capacities = static.capacities(contents.unit)
    return contents


def _places(contents: Contents, module: Module, values: Iterable[tuple[str, Value]]) -> list[int]:
    known = {variable.name: place for place, variable in enumerate(contents.variables)}
    places = []
    for name, value in values:
        if name not in known:
            load, known[name] = module.variables[name].load, len(contents.variables)
            saved = load() if load else None
            contents.variables.append(Variable(name, value.type, saved, 0 if saved is None else aligned(saved.nbytes)))
        variable = contents.variables[known[name]]
        ranks = {
            len(value.type.shape),
            len(variable.type.shape),
            *(() if variable.saved is None else [variable.saved.ndim]),
        }
        if len(ranks) > 1:
            raise BlockedError("becoming a C library", [Blocker(name, "its rank changes.", "Save it with a shape.")])
        places.append(known[name])
    return places


class _StaticMemory:
    def __init__(self, given: Mapping[str, int]) -> None:
        self._given, self._boundable = given, set[str]()
        self._largest: dict[int, float] = {}
        self._blockers: list[Blocker] = []
        self._exchanged: list[tuple[int, int]] = []

    def add(self, bounds: Bounds, function: Function, memory: MemoryPlan, written: list[Variable]) -> None:
        sizes = {value: stored_bytes(value) for value in memory.buffers}
        self._boundable |= bounds.names
        self._blockers += bounds.blockers(symbols_of([*sizes.values(), scratch_floats(function)]))
        if has_heap(function):
            self._add_heap(memory.slot_count)
        if self._blockers:
            return
        self._largest[0] = max(self._largest.get(0, 0), 4 * bounds.largest(scratch_floats(function)))
        for value, size in sizes.items():
            slot, start = memory.buffers[value].slot, memory.buffers[value].offset or 0
            self._largest[slot] = max(self._largest.get(slot, 0), start + bounds.largest(size))
        pairs = [(first.slot, second.slot) for exchanges in memory.exchanges.values() for first, second in exchanges]
        self._exchanged += pairs
        for variable, value in zip(written[::-1], function.results[::-1], strict=False):
            elements = math.prod(int(bounds.largest(dim)) for dim in value.type.shape)
            variable.capacity = max(variable.capacity, aligned(elements * width_of(value.type.dtype)))

    def _add_heap(self, slot: int) -> None:
        self._boundable.add(_TEXT_BYTES)
        self._largest[slot] = max(self._largest.get(slot, 0), self._given.get(_TEXT_BYTES, 0))
        if _TEXT_BYTES not in self._given:
            cause = "the bytes of the strings that a call takes and makes have no bound."
            self._blockers.append(Blocker("strings", cause, f"Give one with --bound {_TEXT_BYTES}=N."))

    def capacities(self, unit: Unit) -> list[int]:
        for name in sorted(self._given.keys() - self._boundable):
            raise Error(f"there is no size {name!r} to bound.{did_you_mean(name, self._boundable)} Leave it out.")
        if self._blockers:
            raise BlockedError("becoming a C library with --static-memory", self._blockers)
        largest = [aligned(int(self._largest.get(slot, 0))) for slot in range(unit.slot_count)]
        while uneven := [(a, b) for a, b in self._exchanged if largest[a] != largest[b]]:
            for a, b in uneven:  # Either may end up with the other's memory.
                largest[a] = largest[b] = max(largest[a], largest[b])
        return largest
