"""The ops that must not change places, although no data flows between them."""

from itertools import pairwise

from tfkiln.backends.tflite.vocabulary import EFFECTS
from tfkiln.formats.table import varint
from tfkiln.ir import Op, Value

_METADATA_VERSION = 1


def control_edges(operators: list[Op], is_ordered: bool) -> list[tuple[Op, Op]]:
    """A delegate reorders ops as it groups them. Effects and checks must keep their order, and so must every op of a
    function that was ordered to fit a memory budget.
    """
    return list(pairwise(op for op in operators if is_ordered or must_keep_its_place(op)))


def must_keep_its_place(op: Op) -> bool:
    """Whether `op` has an effect, or is computed only because it may fail."""
    return op.kind in EFFECTS or any(map(_is_kept, op.results))


def _is_kept(value: Value) -> bool:
    return any(user.name == "tfl.keep" for user in value.users)


def encode_edges(subgraphs: list[list[tuple[int, int]]]) -> bytes:
    """The metadata `model_control_dependencies`: varints, with the positions of ops in zigzag form."""
    numbers = [_METADATA_VERSION, len(subgraphs)]
    for edges in subgraphs:
        numbers += [len(edges), *(2 * position for edge in edges for position in edge)]
    return b"".join(map(varint, numbers))
