"""Symbolic sizes as C expressions."""

from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from itertools import count

from tfkiln.backends.native.codegen.text import Lines
from tfkiln.ir import Dim, Shape
from tfkiln.ir.dims import Atom, Monomial, terms_of


class Sizes:
    """Gives each symbol a variable, and each other part of a size a constant where it is first needed."""

    def __init__(self, lines: Lines) -> None:
        self._lines = lines
        self._names: ChainMap[str | Monomial, str] = ChainMap()
        self._numbers = count()

    @contextmanager
    def scope(self, head: str = "") -> Iterator[None]:
        """A block of C. What is declared in it is forgotten at its end."""
        self._names = self._names.new_child()
        with self._lines.block(head):
            yield
        self._names = self._names.parents

    def declare(self, symbol: str, value: str = "0") -> str:
        name = self._names[symbol] = f"n{next(self._numbers)}"
        self._lines.add(f"int64_t {name} = {value};")
        return name

    def variable(self, symbol: str) -> str:
        return self._names[symbol]

    def __call__(self, dim: Dim) -> str:
        """An expression that needs no brackets around it."""
        terms = [_term(factor, self._monomial(atoms) if atoms else "") for atoms, factor in terms_of(dim).items()]
        text = " + ".join(terms).replace("+ -", "- ") or "0"
        return text if text.isalnum() else f"({text})"

    def bytes(self, shape: Shape, width: int) -> str:
        """Never too small, however large the sizes are."""
        for dim in shape:
            width *= dim if isinstance(dim, int) else 1
        symbolic = (self(dim) for dim in shape if not isinstance(dim, int))
        return reduce(lambda a, b: f"kiln_size_times({a}, {b})", symbolic, str(min(width, 1 << 62)))

    def wrapping(self, dim: Dim) -> str:
        """The low 64 bits, however large the terms are."""
        terms = ([f"(uint64_t){factor}", *map(self._atom, atoms)] for atoms, factor in terms_of(dim).items())
        return f"({' + '.join(map(' * '.join, terms)) or 0})"

    def is_nonzero(self, dim: Dim) -> str:
        """Exact even where the terms are huge, as they are in the condition for two sizes to broadcast."""
        return f"{self.wrapping(dim)} != 0"

    def _monomial(self, atoms: Monomial) -> str:
        if len(atoms) == 1:
            return self._atom(atoms[0])
        if atoms not in self._names:
            self._define(atoms, f"kiln_size_times({self._monomial(atoms[:-1])}, {self._atom(atoms[-1])})")
        return self._names[atoms]

    def _atom(self, atom: Atom) -> str:
        if atom.kind != "symbol" and atom.text not in self._names:
            self._define(atom.text, reduce(lambda a, b: f"kiln_size_{atom.kind}({a}, {b})", map(self, atom.args)))
        return self._names[atom.text]

    def _define(self, key: str | Monomial, expression: str) -> None:
        self._names[key] = f"n{next(self._numbers)}"
        self._lines.add(f"const int64_t {self._names[key]} = {expression};")


def _term(factor: int, name: str) -> str:
    if not name:
        return str(factor) if factor > -(1 << 63) else "INT64_MIN"
    return {1: name, -1: f"-{name}"}.get(factor, f"{factor} * {name}")
