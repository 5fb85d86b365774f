"""Symbolic dimensions: canonical integer polynomials over named sizes, each of which is at least 0.

`==` compares canonical forms: equal means always equal, but different only means not known to be equal. Order is
asked for with `provably_le`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, TypeAlias

AtomKind: TypeAlias = Literal["symbol", "floordiv", "min", "max", "broadcast"]
_PROOF_DEPTH = 5


@dataclass(frozen=True, order=True, slots=True)
class Atom:
    """A factor of a polynomial: a symbol, or a function of dimensions that polynomial arithmetic treats as opaque."""

    text: str
    kind: AtomKind = field(compare=False)
    args: tuple[Dim, ...] = field(compare=False)
    symbols: frozenset[str] = field(compare=False)


Monomial: TypeAlias = tuple[Atom, ...]


class Symbolic:
    """A polynomial that is not a plain integer. Its text is a Python expression that identifies it."""

    __slots__ = ("symbols", "terms", "text")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: (not term[0], term[0])))
        self.symbols: frozenset[str] = frozenset().union(*(atom.symbols for atoms in terms for atom in atoms))
        self.text = " + ".join(_term_text(*term) for term in self.terms.items()).replace("+ -", "- ")

    @property
    def atom(self) -> Atom | None:
        """The atom that this polynomial consists of, or None if there is more to it."""
        (atoms, coefficient), *others = self.terms.items()
        return atoms[0] if not others and coefficient == 1 and len(atoms) == 1 else None

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbolic) and self.text == other.text

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Symbolic):
            return NotImplemented
        return _polynomial([*self.terms.items(), *terms_of(other).items()])

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Symbolic):
            return NotImplemented
        return _times(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other if isinstance(other, int | Symbolic) else NotImplemented

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floor_div(self, other) if isinstance(other, int | Symbolic) else NotImplemented

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floor_div(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other if isinstance(other, int | Symbolic) else NotImplemented

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self


Dim: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Dim, ...]


def symbol(name: str) -> Symbolic:
    return Symbolic({(Atom(name, "symbol", (), frozenset([name])),): 1})


def symbol_name(dim: Dim) -> str | None:
    """The name of the symbol that `dim` is, if it is a bare one."""
    atom = _atom_of(dim, "symbol")
    return atom.text if atom else None


def symbols_of(dims: Iterable[Dim]) -> set[str]:
    return {name for dim in dims if isinstance(dim, Symbolic) for name in dim.symbols}


def terms_of(dim: Dim) -> dict[Monomial, int]:
    return dim.terms if isinstance(dim, Symbolic) else {(): dim} if dim else {}


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def floor_div(a: Dim, b: Dim) -> Dim:
    """Division by zero gives 0, so that every dimension has a value even where a requirement has failed."""
    if b == 0 or a == 0:
        return 0
    if isinstance(b, Symbolic):
        quotient = _exact_quotient(a, b)
        return _apply("floordiv", a, b) if quotient is None else quotient
    if isinstance(a, int):
        return a // b
    if b < 0:
        return floor_div(-a, -b)
    whole = _polynomial((atoms, c // b) for atoms, c in a.terms.items())
    rest = a - whole * b
    if isinstance(rest, int):
        return whole
    common = math.gcd(b, *(c for atoms, c in rest.terms.items() if atoms))
    rest, b = _polynomial((atoms, c // common) for atoms, c in rest.terms.items()), b // common
    offset = terms_of(rest).get((), 0)
    if (inner := _atom_of(rest - offset, "floordiv")) and isinstance(divisor := inner.args[1], int):
        return whole + floor_div(inner.args[0] + offset * divisor, divisor * b)
    return whole + _apply("floordiv", rest, b)


def least_dividend(dividend: Dim, divisor: int) -> tuple[Dim, Dim]:
    """`(whole, rest)` such that `dividend // divisor` is `whole + rest // divisor`, with the factors of `rest` small.

    The canonical form of `-n // 1000` holds `999*n`, which would overflow on a target that computes sizes in int32.
    """
    whole = _polynomial((atoms, 1) for atoms, c in terms_of(dividend).items() if atoms and 2 * c > divisor)
    return whole, dividend - whole * divisor


def ceil_div(a: Dim, b: Dim) -> Dim:
    return floor_div(a + b - 1, b)


def min_dim(a: Dim, b: Dim) -> Dim:
    return a if provably_le(a, b) else b if provably_le(b, a) else _apply("min", *sorted((a, b), key=str))


def max_dim(a: Dim, b: Dim) -> Dim:
    return b if provably_le(a, b) else a if provably_le(b, a) else _apply("max", *sorted((a, b), key=str))


def broadcast_dim(*dims: Dim) -> Dim:
    """The size that `dims` broadcast to: whichever is not 1. The caller must require that they are compatible."""
    flat: set[Dim] = set()
    for dim in dims:
        atom = _atom_of(dim, "broadcast")
        flat.update(atom.args if atom else [dim])
    flat.discard(1)
    if fixed := [dim for dim in flat if isinstance(dim, int)]:
        return max(fixed)
    return _apply("broadcast", *sorted(flat, key=str)) if len(flat) > 1 else next(iter(flat), 1)


def is_broadcast_of(joined: Dim, part: Dim) -> bool:
    """Whether `joined` came from broadcasting `part` against other sizes, so that `part` is 1 or is equal to it."""
    return _atom_of(joined, "broadcast") is not None and broadcast_dim(joined, part) == joined


def provably_le(a: Dim, b: Dim) -> bool:
    return _is_nonnegative(b - a, _PROOF_DEPTH)


def provably_different(a: Dim, b: Dim) -> bool:
    return provably_le(a + 1, b) or provably_le(b + 1, a)


def is_near_overflow(dim: Dim, bits: int) -> bool:
    """Whether ordinary sizes could take `dim` out of a signed integer's range, as the constants of a hash do."""
    return any(abs(c) >= 1 << (bits - (8 if atoms else 2)) for atoms, c in terms_of(dim).items())


def substitute(dim: Dim, sizes: Mapping[str, Dim]) -> Dim:
    """`dim` with the symbols that `sizes` names replaced."""
    if isinstance(dim, int) or not any(name in sizes for name in dim.symbols):
        return dim
    total: Dim = 0
    for atoms, coefficient in dim.terms.items():
        total = total + coefficient * product(_substitute_atom(atom, sizes) for atom in atoms)
    return total


def evaluate(dim: Dim, sizes: Mapping[str, int]) -> int:
    value = substitute(dim, sizes)
    assert isinstance(value, int), f"{value} is unbound"
    return value


ATOM_FUNCTIONS: dict[str, Callable[..., Dim]] = {
    "floordiv": floor_div,
    "min": min_dim,
    "max": max_dim,
    "broadcast": broadcast_dim,
}


def _substitute_atom(atom: Atom, sizes: Mapping[str, Dim]) -> Dim:
    if atom.kind == "symbol":
        return sizes[atom.text] if atom.text in sizes else symbol(atom.text)
    return ATOM_FUNCTIONS[atom.kind](*(substitute(arg, sizes) for arg in atom.args))


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    merged: dict[Monomial, int] = {}
    for atoms, coefficient in terms:
        merged[atoms] = merged.get(atoms, 0) + coefficient
    merged = {atoms: coefficient for atoms, coefficient in merged.items() if coefficient}
    return Symbolic(merged) if any(merged) else merged.get((), 0)


@lru_cache(maxsize=8192, typed=True)
def _times(left: Symbolic, right: Dim) -> Dim:
    """Remembered, because passes ask for the sizes of the same few shapes over and over."""
    return _polynomial(
        (tuple(sorted(ours + theirs)), a * b) for ours, a in left.terms.items() for theirs, b in terms_of(right).items()
    )


def _apply(kind: AtomKind, *args: Dim) -> Symbolic:
    atom = Atom(f"{kind}({', '.join(map(str, args))})", kind, args, frozenset(symbols_of(args)))
    return Symbolic({(atom,): 1})


def _atom_of(dim: Dim, kind: AtomKind) -> Atom | None:
    atom = dim.atom if isinstance(dim, Symbolic) else None
    return atom if atom and atom.kind == kind else None


def _term_text(atoms: Monomial, coefficient: int) -> str:
    factors = "*".join(atom.text for atom in atoms)
    return {1: factors, -1: f"-{factors}"}.get(coefficient, f"{coefficient}*{factors}") if atoms else str(coefficient)


def _exact_quotient(a: Dim, b: Symbolic) -> Dim | None:
    """Long division by the leading term, in graded lexicographic order."""

    def leading(dim: Dim) -> tuple[Monomial, int]:
        return min(terms_of(dim).items(), key=lambda term: (-len(term[0]), term[0]))

    divisor_atoms, divisor = leading(b)
    quotient: Dim = 0
    while a != 0:
        atoms, coefficient = leading(a)
        left = list(atoms)
        for atom in divisor_atoms:
            if atom not in left:
                return None
            left.remove(atom)
        if coefficient % divisor:
            return None
        step = _polynomial([(tuple(left), coefficient // divisor)])
        quotient, a = quotient + step, a - step * b
    return quotient


@lru_cache(maxsize=8192)
def _is_nonnegative(dim: Dim, depth: int) -> bool:
    if isinstance(dim, int):
        return dim >= 0
    if depth == 0:
        return False
    if all(c > 0 and all(_atom_is_nonnegative(atom, depth) for atom in atoms) for atoms, c in dim.terms.items()):
        return True
    for atoms, coefficient in dim.terms.items():
        if len(atoms) != 1:
            continue
        atom, rest = atoms[0], dim - Symbolic({atoms: coefficient})
        if atom.kind in ("min", "max", "broadcast"):
            one_suffices = atom.kind != "broadcast" and (atom.kind == "max") == (coefficient > 0)
            cases = (_is_nonnegative(rest + coefficient * arg, depth - 1) for arg in atom.args)
            if any(cases) if one_suffices else all(cases):
                return True
        elif atom.kind == "floordiv" and isinstance(divisor := atom.args[1], int):
            # a - (d - 1) <= d * (a // d) <= a, and an integer above -1 is at least 0.
            bound = atom.args[0] - (divisor - 1) if coefficient > 0 else atom.args[0]
            if _is_nonnegative(rest * divisor + coefficient * bound + divisor - 1, depth - 1):
                return True
    return False


def _atom_is_nonnegative(atom: Atom, depth: int) -> bool:
    cases = (_is_nonnegative(arg, depth - 1) for arg in atom.args)
    return any(cases) if atom.kind == "max" else all(cases)


# The `?` of TensorFlow's types. Two of them compare equal without being the same size, so it never enters core.
OPEN = symbol("?")
