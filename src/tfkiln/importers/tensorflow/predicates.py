"""A condition on a reference variable reads it once, so that assigning to the variable does not change the arm."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tfkiln.importers.tensorflow.deadness import IDENTITIES, SWITCHES
from tfkiln.importers.tensorflow.frames import ENTERS
from tfkiln.importers.tensorflow.nodes import Node, Tensor
from tfkiln.importers.tensorflow.references import VARIABLES, resource_twin

_PASS_ON = (*IDENTITIES, *SWITCHES, *ENTERS)


def snapshot_predicates(nodes: Sequence[Node]) -> list[Node]:
    """Without this, all conditions on one variable would count as one choice. `nodes` are in running order.

    The Switches of one `tf.cond`, and of its gradient, take the same tensor after the same control inputs: the first
    directly, and the others through an Identity called `pred_id`.
    """
    by_name = {node.name: node for node in nodes}
    assigned = {_variable(node.inputs[0], by_name) for node in nodes if node.inputs and _is_update(node)} - {None}
    snapshots: dict[tuple[Tensor, frozenset[str]], Node] = {}
    result = []
    for node in nodes:
        if node.kind in SWITCHES and assigned and _variable(node.inputs[1], by_name) in assigned:
            passer = by_name[node.inputs[1][0]]
            is_indirect = passer.kind in IDENTITIES and passer.name.rpartition("/")[2].startswith("pred_id")
            tensor, controls = (passer.inputs[0], passer.controls) if is_indirect else (node.inputs[1], node.controls)
            if (key := (tensor, frozenset(controls))) not in snapshots:
                dtypes = [(passer.dtypes or [])[node.inputs[1][1]]]
                snapshots[key] = Node(f"{node.name}:read", "Snapshot", [tensor], list(controls), {}, dtypes)
                result.append(snapshots[key])
            node = replace(node, inputs=[node.inputs[0], (snapshots[key].name, 0)])
        result.append(node)
    return result


def _is_update(node: Node) -> bool:
    return node.kind != "IsVariableInitialized" and resource_twin(node.kind) is not None


def _variable(tensor: Tensor, nodes: Mapping[str, Node]) -> str | None:
    """The variable that a tensor refers to. An update gives back the reference that it was given."""
    node = nodes.get(tensor[0])
    while node and node.inputs and (node.kind in _PASS_ON or _is_update(node)):
        node = nodes.get(node.inputs[0][0])
    return node.name if node and node.kind in VARIABLES and node.kind != "VarHandleOp" else None
