"""Write docs/ops.md: the ops that have a lowering, and the targets on which the tests compare them with TensorFlow.

    python scripts/generate_op_table.py

It traces the tests' functions and reads their `known_failures`, which the tests themselves keep true.
"""

import importlib
import sys
from collections import defaultdict
from pathlib import Path

import pytest

import tfkiln
from tfkiln.tf.lowering import all_lowerings
from tfkiln.tf.vocabulary import op_def

ROOT = Path(__file__).resolve().parents[1]
TESTS = [str(ROOT / "tests" / folder) for folder in ("ops", "state", "host")]
TARGETS = ("reference", "xla", "native", "tflite")
MARKER = "<!-- The rest is written by scripts/generate_op_table.py. -->"
GLUE = {"Placeholder", "VarIsInitializedOp"}
"""In the tests' graphs, but not on the way to their outputs."""


class Recorder:
    """A pytest plugin that stands in for the harness. By op type and target: why each test fails, or None."""

    def __init__(self) -> None:
        self.outcomes: dict[str, dict[str, list[str | None]]] = defaultdict(lambda: defaultdict(list))

    def pytest_sessionstart(self) -> None:
        self.backends, harness, sessions = (
            importlib.import_module(f"support.{name}") for name in ("backends", "harness", "sessions")
        )

        def agrees(function, *inputs, shapes=("static", "open"), known_failures=None, **_):
            for mode in shapes:
                with harness.exported(function, inputs, mode) as (concrete, *_):
                    self.note(concrete.graph, TARGETS, known_failures or {})

        def agrees_with_session(graph, *_, only=None, **__):
            self.note(graph, only or TARGETS, {})

        harness.agrees, sessions.agrees_with_session = agrees, agrees_with_session
        tfkiln.load = lambda *_, **__: pytest.skip("it compares nothing through the harness")

    def note(self, graph, targets, known_failures) -> None:
        graph = graph.as_graph_def()
        nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
        for kind in {node.op for node in nodes} - GLUE:
            for target in set(targets) & set(self.backends.CHOSEN):
                excuse = known_failures.get(target)
                self.outcomes[kind][target].append(excuse if kind in getattr(excuse, "kinds", ()) else None)

    def cell(self, kind: str, target: str) -> str:
        reasons = self.outcomes[kind][target]
        return "" if not reasons else f"{reasons[0]}" if all(reasons) else "yes"


def with_lowerings() -> set[str]:
    """Without the compiler's own op types, and those whose lowering only explains a refusal."""
    return {
        kind
        for kind, lowering in all_lowerings().items()
        if op_def(kind) and not lowering.function.__module__.endswith(".refusals")
    }


def page(recorder: Recorder) -> str:
    tested = sorted(recorder.outcomes, key=str.lower)
    others = sorted(with_lowerings() - {*tested}, key=str.lower)
    everywhere = sum(all(recorder.cell(kind, target) == "yes" for target in TARGETS) for kind in tested)
    return "\n".join(
        [
            "## Ops by target",
            "",
            f"The tests compare {len(tested)} op types with TensorFlow. {everywhere} run on all four targets.",
            "An empty cell has no test; `tflite` refuses most ops on strings, records and datasets.",
            "",
            f"| Op | {' | '.join(TARGETS)} |",
            "|---" * (len(TARGETS) + 1) + "|",
            *(f"| `{kind}` | {' | '.join(recorder.cell(kind, target) for target in TARGETS)} |" for kind in tested),
            "",
            "## The other ops",
            "",
            f"These {len(others)} have a lowering too, but the table's tests do not hold them.",
            "",
            ", ".join(f"`{kind}`" for kind in others),
        ]
    )


def main() -> None:
    recorder, path = Recorder(), ROOT / "docs" / "ops.md"
    options = ["-q", "-W", "ignore", "-m", "", "--ignore-glob=*sweeps.py", "--ignore-glob=*random_programs.py"]
    if status := pytest.main([*options, *TESTS], [recorder]):
        sys.exit(status)
    introduction = path.read_text().partition(MARKER)[0]
    path.write_text(f"{introduction}{MARKER}\n\n{page(recorder)}\n")


if __name__ == "__main__":
    main()
