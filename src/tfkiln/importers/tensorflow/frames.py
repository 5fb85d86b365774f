"""Folds each TensorFlow 1 loop frame into one node, which leaves a graph without cycles at every level.

x -> Enter -> Merge -> Switch -> Exit -> y                 x -> Loop -> Identity -> y
                ^        '-> body -> NextIteration   =>
                '-------------------------'
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tfkiln.errors import UnsupportedError
from tfkiln.importers.tensorflow.deadness import DEEPEST_NESTING, MERGES, too_deep
from tfkiln.importers.tensorflow.nodes import BACK_EDGES, Node, Tensor, in_running_order, malformed

ENTERS = ("Enter", "RefEnter")
EXITS = ("Exit", "RefExit")


@dataclass(eq=False, slots=True)
class Loop(Node):
    """A whole frame as one node.

    Its inputs are the initial values of `carried`, and then those of `invariants`. Its outputs are `exits`.
    """

    body: list[Node]
    """Every node in the frame, the condition's too. They read `carried` and `invariants` as if those were fed."""
    carried: list[Node]
    invariants: list[Tensor]
    condition: Tensor
    updates: list[Tensor]
    exits: list[Tensor]


@dataclass(eq=False)
class _Frame:
    name: str
    parent: _Frame | None
    depth: int = 0
    enters: list[Node] = field(default_factory=list)
    members: list[Node] = field(default_factory=list)
    exits: list[Node] = field(default_factory=list)


def fold_frames(nodes: Sequence[Node]) -> list[Node]:
    """Replace each frame with a `Loop`. `nodes` are in running order, and so is the result."""
    root, *frames = _assign_frames(nodes)
    positions = {node.name: position for position, node in enumerate(nodes)}

    def ordered(members: list[Node]) -> list[Node]:
        return in_running_order(
            {node.name: node for node in sorted(members, key=lambda node: positions.get(node.name, len(nodes)))}
        )

    for frame in sorted(frames, key=lambda frame: -frame.depth):
        assert frame.parent
        loop = _fold(frame)
        loop.body = ordered(loop.body)
        positions[loop.name] = positions[loop.condition[0]]
        frame.parent.members.append(loop)
        for index, node in enumerate(frame.exits):
            frame.parent.members.append(Node(node.name, "Identity", [(loop.name, index)], [], {}, node.dtypes))
    if stray := next((node for node in root.members if node.kind in BACK_EDGES), None):
        raise malformed(stray.name, "is in no loop")
    return ordered(root.members)


def _assign_frames(nodes: Sequence[Node]) -> list[_Frame]:
    root = _Frame("", None)
    frames: dict[tuple[_Frame, str], _Frame] = {}
    output_frames: dict[str, _Frame] = {}
    back_edges = {node.name for node in nodes if node.kind in BACK_EDGES}
    for node in nodes:
        found = {output_frames.get(name, root) for name in node.predecessors if name not in back_edges}
        if len(found) > 1:
            raise malformed(node.name, "has inputs from inside and outside a loop")
        frame = found.pop() if found else root
        if node.kind in ENTERS:
            name = node.attrs["frame_name"]
            frame = frames.setdefault((frame, name), _Frame(name, frame, frame.depth + 1))
            if frame.depth > DEEPEST_NESTING:
                raise too_deep(node.name)
            frame.enters.append(node)
        elif node.kind in EXITS:
            if frame.parent is None:
                raise malformed(node.name, "is in no loop")
            frame.exits.append(node)
            frame = frame.parent
        else:
            frame.members.append(node)
        output_frames[node.name] = frame
    return [root, *frames.values()]


def _irregular(frame: _Frame, why: str) -> UnsupportedError:
    return UnsupportedError(f"the loop {frame.name!r} {why}.", "Build it with tf.while_loop.")


def _fold(frame: _Frame) -> Loop:
    conditions = [node for node in frame.members if node.kind == "LoopCond"]
    if len(conditions) != 1:
        raise _irregular(frame, f"has {len(conditions)} conditions")
    invariants = [node for node in frame.enters if node.attrs.get("is_constant")]
    firsts = {node.name: node for node in frame.enters if not node.attrs.get("is_constant")}
    back_edges = {node.name for node in frame.members if node.kind in BACK_EDGES}
    carried, starts, updates, body = [], [], [], []
    for node in frame.members:
        entering = [firsts[name] for name, _ in node.inputs if name in firsts]
        returning = [tensor for tensor in node.inputs if tensor[0] in back_edges]
        if not entering and not returning:
            body.append(replace(node, kind="Identity", attrs={}) if node.name in back_edges else node)
        elif node.kind in MERGES and len(entering) == len(returning) == 1 and len(node.inputs) == 2:
            carried.append(node)
            starts += entering
            updates += returning
        else:
            raise _irregular(frame, f"carries a value to {node.name!r} that does not pass through a Merge")
    # An Exit stays in the body too, as an Identity under another name, so that its control inputs still count.
    leaving = [Node(f"{node.name}:", "Identity", node.inputs, node.controls, {}, node.dtypes) for node in frame.exits]
    return Loop(
        name=f"{conditions[0].name}:",
        kind="While",
        inputs=[node.inputs[0] for node in starts + invariants],
        controls=[name for node in frame.enters for name in node.controls],
        attrs={"frame_name": frame.name, "parallel_iterations": frame.enters[0].attrs.get("parallel_iterations", 10)},
        dtypes=None,
        body=body + leaving,
        carried=carried,
        invariants=[(node.name, 0) for node in invariants],
        condition=(conditions[0].name, 0),
        updates=updates,
        exits=[(node.name, 0) for node in leaving],
    )
