"""The table of rules for StableHLO's ops, and the walk that applies them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.errors import UnsupportedError
from tfkiln.ir import Block, Dim, Location, Op, Shape, Value
from tfkiln.tf.stablehlo.programs import Program

_F = TypeVar("_F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Broadcast:
    """`source` broadcast to `shape`. StableHLO spells out every broadcast, and core's elementwise ops need none."""

    source: Tensor
    shape: Shape


Lazy: TypeAlias = Tensor | Broadcast

RULES: dict[str, Callable[..., Lazy | Sequence[Lazy]]] = {}
_TAKING_BROADCASTS: set[str] = set()


def rule(*kinds: str, lazy: bool = False) -> Callable[[_F], _F]:
    """A rule takes the walk, the op and its operands. Only a `lazy` one is given a `Broadcast`.

    A custom call or a composite goes by its target's name.
    """

    def register(function: _F) -> _F:
        RULES.update(dict.fromkeys(kinds, function))
        _TAKING_BROADCASTS.update(kinds if lazy else ())
        return function

    return register


def kind_of(op: Op) -> str:
    if op.name == "stablehlo.custom_call":
        return str(op.attrs["call_target_name"])
    if op.name == "stablehlo.composite" and op.attrs["name"] in RULES:
        return str(op.attrs["name"])
    return op.name.removeprefix("stablehlo.")


def whole(x: Lazy) -> Tensor:
    return core.broadcast_to(x.source, x.shape) if isinstance(x, Broadcast) else x


def unsupported(what: str) -> UnsupportedError:
    return UnsupportedError(f"{what} is not supported in StableHLO.", "Compute it outside the exported function.")


@dataclass
class Walk:
    """One call of one function. `scope` begins the name of each layer."""

    b: Builder
    program: Program
    scope: str
    values: dict[Value, Lazy] = field(default_factory=dict)

    def __getitem__(self, value: Value) -> Tensor:
        return whole(self.values[value])

    def call(self, name: str, operands: Sequence[Lazy]) -> list[Lazy]:
        callee = Walk(self.b, self.program, self.b.location.layer)
        return callee.lazy_block(self.program.functions[name].body, operands)

    def block(self, block: Block, *arguments: Lazy) -> list[Tensor]:
        """A region on scalars may be given whole tensors, and then acts on each element."""
        return list(map(whole, self.lazy_block(block, arguments)))

    def lazy_block(self, block: Block, arguments: Sequence[Lazy]) -> list[Lazy]:
        self.values.update(zip(block.arguments, arguments, strict=True))
        outside = self.b.location
        for op in block.ops()[:-1]:
            kind = kind_of(op)
            if kind not in RULES:
                raise unsupported(f"the op {kind}")
            self.b.location = Location("/".join(filter(None, (self.scope, op.location.layer))), outside.kind)
            operands = [self.values[value] if kind in _TAKING_BROADCASTS else self[value] for value in op.operands]
            results = RULES[kind](self, op, *operands)
            self.values.update(zip(op.results, results if isinstance(results, Sequence) else [results], strict=True))
        self.b.location = outside
        return [self.values[value] for value in block.terminator.operands]

    def integers(self, x: Tensor) -> list[Dim]:
        """The entries of a small tensor. Those that depend on data become sizes, and so must not be negative."""
        known = [entry for entry in self.b.known_entries(x) if entry is not None]
        return known if len(known) == x.size else list(self.b.dims(x))

    def shape(self, sizes: Tensor, result: Value) -> Shape:
        """The shape that an operand gives for a result, which may itself state some sizes."""
        pairs = zip(result.type.shape, self.b.dims(sizes), strict=True)
        return tuple(stated if isinstance(stated, int) else given for stated, given in pairs)


def spelling(region: Block) -> tuple[str, ...]:
    """A region's ops as text, with its values numbered in order, for comparing it with a known one."""
    numbers = {value: number for number, value in enumerate(region.arguments)}
    lines = []
    for op in region:
        name = op.attrs.get("comparison_direction") or kind_of(op).removeprefix("func.")
        lines.append(" ".join([name, *(str(numbers.get(value, "outer")) for value in op.operands)]))
        numbers.update({value: len(numbers) + place for place, value in enumerate(op.results)})
    return tuple(lines)


def combiner(region: Block) -> str | None:
    """The commutative op, such as `add`, that a region applies to its two arguments, if that is all that it does."""
    first, *rest = spelling(region)
    name, *operands = first.split()
    is_simple = rest == ["return 2"] and sorted(operands) == ["0", "1"]
    return name if is_simple and name in ("add", "multiply", "maximum", "minimum", "and", "or") else None
