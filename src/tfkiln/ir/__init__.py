"""One SSA IR with regions, shared by every vocabulary: `tf.*`, `core.*` and `tfl.*`."""

from tfkiln.ir.attributes import PartialShape, SymbolRef
from tfkiln.ir.dims import OPEN, Dim, Shape, Symbolic
from tfkiln.ir.dtypes import Array, DType
from tfkiln.ir.graph import NOWHERE, Block, Location, Op, Region, Value
from tfkiln.ir.module import Function, Module, Signature, Stage, Variable
from tfkiln.ir.specs import OpSpec, Role
from tfkiln.ir.types import BareType, TensorType, UnrankedError

__all__ = [
    "NOWHERE",
    "OPEN",
    "Array",
    "BareType",
    "Block",
    "DType",
    "Dim",
    "Function",
    "Location",
    "Module",
    "Op",
    "OpSpec",
    "PartialShape",
    "Region",
    "Role",
    "Shape",
    "Signature",
    "Stage",
    "SymbolRef",
    "Symbolic",
    "TensorType",
    "UnrankedError",
    "Value",
    "Variable",
]
