"""Fuzz one of the readers. Any exception but a `tfkiln.Error` is a finding, as is a hang or a great deal of memory.

    python fuzz/make_seeds.py build/fuzz
    python fuzz/fuzz.py build/fuzz/checkpoint -max_total_time=60     # or graph, saved_model, mlir, tflite, keras

Options go to libFuzzer. A finding is saved beside the folder; name that file last to run it again.
"""

import json
import random
import shutil
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

import atheris

with atheris.instrument_imports(include=["tfkiln"]):
    import tfkiln.importers.tensorflow.files
    from tfkiln.errors import Error
    from tfkiln.formats import checkpoint, table
    from tfkiln.formats.hdf5 import Hdf5File
    from tfkiln.formats.protos import parse_binary
    from tfkiln.importers import import_model
    from tfkiln.importers.keras import import_saved
    from tfkiln.importers.keras.definitions import all_definitions
    from tfkiln.importers.keras.files import Saved

FILES = {
    "checkpoint": "variables/variables.index",
    "graph": "graph.pb",
    "saved_model": "saved_model.pb",
    "mlir": "model.mlir",
    "tflite": "model.tflite",
    "keras": "model.json",
}
AWKWARD = [None, True, False, -1, 0, 1, 2, 3, 1 << 30, 1 << 40, 1e300, 0.5, "", "same", "int8", [], [0], [1, 1], {}]
MESSAGES = {"graph": "GraphDef", "saved_model": "SavedModel"}


def read(file: Path, data: bytes) -> None:
    file.write_bytes(data)
    with suppress(Error):
        if file.suffix == ".index":
            dict(checkpoint.Checkpoint(file.with_suffix("")))
        else:
            for variable in import_model(file).variables.values():
                if variable.load:
                    variable.load()


def rewire(kind: str, data: bytes, largest: int, seed: int) -> bytes:
    """Changed bytes seldom leave a graph that parses, so mostly swap parts between its nodes instead."""
    rng, message = random.Random(seed), parse_binary(kind, data)
    graphs = [] if message is None else [message] if kind == "GraphDef" else [m.graph_def for m in message.meta_graphs]
    bodies = [nodes for g in graphs for nodes in (g.node, *(f.node_def for f in g.library.function)) if nodes]
    if not bodies or rng.random() < 0.2:
        return atheris.Mutate(data, largest)
    nodes = rng.choice(bodies)
    node, other = rng.choice(nodes), rng.choice(nodes)
    change = rng.randrange(4)
    if change == 0 and node.input:
        node.input[rng.randrange(len(node.input))] = rng.choice([other.name, f"{other.name}:1", *other.input])
    elif change == 1:
        node.input.append(f"^{other.name}")
    elif change == 2 and node.attr and other.attr and node is not other:
        node.attr[rng.choice(sorted(node.attr))].CopyFrom(other.attr[rng.choice(sorted(other.attr))])
    else:
        node.op = other.op
    return message.SerializeToString()[:largest]


def read_keras(weights: list[Hdf5File], data: bytes) -> None:
    """An architecture, against each seed's weights. HDF5 itself is parsed by h5py, in a process that may crash."""
    try:
        architecture = json.loads(data)
    except (ValueError, RecursionError):
        return
    for file in weights:
        with suppress(Error):
            version = (2, 15) if isinstance(architecture, dict) and "keras_version" in architecture else (3, 16)
            import_saved(Saved(architecture, version, file), Path(FILES["keras"]), None, None, {})


def replace_value(data: bytes, largest: int, seed: int) -> bytes:
    """Change one value of a JSON text to an awkward one, or to another from the same text."""
    rng, places = random.Random(seed), []
    try:
        pending = [root := [json.loads(data)]]
    except (ValueError, RecursionError):
        return atheris.Mutate(data, largest)
    for holder in pending:
        keys = list(holder) if isinstance(holder, dict) else range(len(holder))
        places += [(holder, key) for key in keys if not str(key).endswith(("izer", "constraint"))]
        pending += [holder[key] for key in keys if isinstance(holder[key], dict | list) and "izer" not in str(key)]
    (holder, key), (source, other) = rng.choice(places), rng.choice(places)
    holder[key] = rng.choice([rng.choice(AWKWARD), json.loads(json.dumps(source[other]))])
    return json.dumps(root[0]).encode()[:largest]


def main(corpus: Path, options: list[str], scratch: Path) -> None:
    target = corpus.name
    shutil.copytree(corpus.parent / ".variables", scratch / "variables")
    if target in ("mlir", "tflite"):
        with atheris.instrument_imports(include=["tfkiln"]):
            __import__(f"{tfkiln.importers.__name__}.{target}")
    if target == "checkpoint":
        # Checksums would turn nearly every input away before the code that they guard.
        table.masked = lambda crc: mock.ANY
    replaying = bool(options) and not options[-1].startswith("-")
    defaults = ["-timeout=10", "-rss_limit_mb=2048", "-max_len=65536", f"-artifact_prefix={corpus}-"]
    arguments = [sys.argv[0], *defaults, *options, *([] if replaying else [str(corpus)])]
    mutator = {"custom_mutator": partial(rewire, MESSAGES[target])} if target in MESSAGES else {}
    reader = partial(read, scratch / FILES[target])
    if target == "keras":
        with atheris.instrument_imports(include=["tfkiln"]):
            all_definitions()
        weights = [Hdf5File(path.open("rb"), path, 1 << 26) for path in sorted(corpus.parent.glob(".weights/*"))]
        reader, mutator = partial(read_keras, weights), {"custom_mutator": replace_value}
    atheris.Setup(arguments, reader, **mutator)
    atheris.Fuzz()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), sys.argv[2:], Path(folder))
