"""Whether arithmetic on sizes can overflow. A dimension is an exact integer, while a tensor wraps around."""

from collections.abc import Collection

from tfkiln.ir import Dim
from tfkiln.ir.dims import is_near_overflow, provably_le, symbol, terms_of
from tfkiln.ir.dtypes import I32

_HEADROOM = 1 << 20
"""No size is taken to be this close to the end of int32's range, so a size plus a small constant fits."""
_SMALL_FACTOR = 1 << 8


def fits_int32(dim: Dim, sizes: Collection[Dim]) -> bool:
    """Whether `dim` always fits, given that each symbol does, and each of `sizes`."""
    if isinstance(dim, int):
        return bool(I32.lowest <= dim <= I32.highest)
    if dim in sizes or (dim.atom and all(fits_int32(arg, sizes) for arg in dim.atom.args)):
        return True
    related = [size for size in sizes if not isinstance(size, int) and size.symbols <= dim.symbols]
    limits = [size + _HEADROOM for size in (*map(symbol, sorted(dim.symbols)), *related)]
    return all(any(provably_le(side, limit) for limit in limits) for side in (dim, -dim))


def is_moderate(dim: Dim) -> bool:
    """Whether `dim` overflows only for tensors of many millions of elements. A hash or a square overflows sooner."""
    return not is_near_overflow(dim, I32.bits) and all(
        abs(factor) < _SMALL_FACTOR and len(set(atoms)) == len(atoms)
        for atoms, factor in terms_of(dim).items()
        if atoms
    )


def is_polynomial(dim: Dim) -> bool:
    """In symbols alone, and not a constant."""
    return not isinstance(dim, int) and all(atom.kind == "symbol" for atoms in dim.terms for atom in atoms)


def can_be_size(dim: Dim, sizes: Collection[Dim]) -> bool:
    """Whether the targets that compute sizes in int32 get `dim` right for as long as it is not huge itself."""
    parts = (arg for atoms in terms_of(dim) for atom in atoms for arg in atom.args)
    return not is_near_overflow(dim, I32.bits) and all(is_moderate(arg) or fits_int32(arg, sizes) for arg in parts)


def has_int32_constants(dim: Dim) -> bool:
    return all(
        I32.lowest <= factor <= I32.highest and all(has_int32_constants(arg) for atom in atoms for arg in atom.args)
        for atoms, factor in terms_of(dim).items()
    )
