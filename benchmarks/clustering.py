#!/usr/bin/env python
"""Seconds that clustering takes on each graph in a folder, taken whole. Nothing is run, so no weights are needed.

    clustering.py FOLDER [--at-most SECONDS]

The graphs are text GraphDefs as TensorFlow's executor sees them, with `_Arg` and `_Retval` nodes for their ends. One
that compiles whole is a single cluster, so each is also cut as if the back end could not take a convolution.
"""

import argparse
import sys
import time
from pathlib import Path

from tfkiln import pipeline
from tfkiln.backends.table import BACKENDS
from tfkiln.formats.protos import message_class, op_registry, parse_text
from tfkiln.importers.tensorflow.meta_graph import import_meta_graph
from tfkiln.ir.cloning import clone_function
from tfkiln.ir.dtypes import RESOURCE
from tfkiln.passes.partition import Capabilities, partition
from tfkiln.rewrite.passes import collector_paused

CUTS = {
    "native": BACKENDS["native"]().partition,
    "xla": BACKENDS["xla"]().partition,
    "no conv": lambda function: partition(function, Capabilities("no conv", lambda op: "conv" not in op.kind)),
}


def replace_argument(node):
    """With a variable or a placeholder."""
    attrs = {name: type(value).FromString(value.SerializeToString()) for name, value in node.attr.items()}
    node.attr.clear()
    is_variable = attrs["T"].type == RESOURCE.tf_number
    node.op = "VarHandleOp" if is_variable else "Placeholder"
    node.attr["dtype"].type = attrs["_handle_dtypes"].list.type[0] if is_variable else attrs["T"].type
    if shapes := attrs.get("_handle_shapes" if is_variable else "_output_shapes"):
        node.attr["shape"].shape.CopyFrom(shapes.list.shape[0])


def whole_graph(path):
    """As a core function, with every result and every effect."""
    graph = parse_text("GraphDef", path.read_text())
    results = [node for node in graph.node if node.op == "_Retval"]
    for node in graph.node:
        if node.op == "_Arg":
            replace_argument(node)
    for node in results:
        node.op = "Identity"
        del node.attr["index"]
    effects = [node.name for node in graph.node if node.op in op_registry() and not op_registry()[node.op].output_arg]
    outputs = [f"{node.name}:0" for node in results] + effects
    module = pipeline.to_optimised_core(import_meta_graph(graph, message_class("MetaGraphDef")(), outputs=outputs))
    return module.functions[module.signatures["serving_default"].function]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--at-most", type=float, default=2.0)
    args, times = parser.parse_args(), []
    for path in sorted(args.folder.glob("*.pbtxt")):
        with collector_paused():
            function = whole_graph(path)
            print(f"{path.name}: {len(list(function.walk()))} core ops")
            for name, cut in CUTS.items():
                copy, start = clone_function(function), time.perf_counter()
                found = cut(copy)
                times.append(time.perf_counter() - start)
                print(f"  {name:8} {times[-1]:5.2f} s, {len(found.clusters)} clusters, {len(found.on_host)} host ops")
    return 0 if times and max(times) <= args.at_most else 1


if __name__ == "__main__":
    sys.exit(main())
