"""A GraphDef has no signature, so an exported one names its ends in the attributes of its last node."""

from collections.abc import Sequence
from typing import Any, NamedTuple

ENDS_PREFIX = "_tfkiln_"


class GraphEnds(NamedTuple):
    inputs: Sequence[str]
    outputs: Sequence[str]
    init_ops: Sequence[str]

    @staticmethod
    def of(graph_def: Any) -> "GraphEnds":
        """All empty for a graph from elsewhere."""
        attrs = graph_def.node[-1].attr if graph_def.node else {}
        listed = (
            attrs[ENDS_PREFIX + field].list.s if ENDS_PREFIX + field in attrs else () for field in GraphEnds._fields
        )
        return GraphEnds(*([name.decode(errors="replace") for name in names] for names in listed))

    def add_to(self, graph_def: Any, name: str) -> None:
        node = graph_def.node.add(name=name, op="NoOp")
        for field, names in self._asdict().items():
            node.attr[ENDS_PREFIX + field].list.s.extend(map(str.encode, names))
