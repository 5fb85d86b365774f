"""Cuts a subgraph at the tensors or layers that the user names."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from tfkiln.errors import Error, did_you_mean
from tfkiln.formats.flatbuffer import Table
from tfkiln.importers.tflite.operators import Operator, operators_of
from tfkiln.importers.tflite.signatures import Ends


def cut(model: Table, whole: Ends, inputs: Sequence[str], outputs: Sequence[str]) -> Ends:
    """The signature's own inputs stay where the outputs still need them."""
    operators = operators_of(model, whole.subgraph)
    names = _names(model["subgraphs"][whole.subgraph]["tensors"], operators)
    fed = {name: _find(model, name, names | whole.outputs | whole.inputs, "input") for name in inputs}
    given = {name: _find(model, name, names | whole.inputs | whole.outputs, "output") for name in outputs}
    given = given or whole.outputs
    needed = needed_operators(operators, fed.values(), given.values())
    read = {*given.values(), *(at for operator in needed for at in operator.inputs)} - {*fed.values()}
    return Ends(whole.subgraph, fed | {key: at for key, at in whole.inputs.items() if at in read}, given, is_cut=True)


def _names(tensors: Sequence[Table], operators: Sequence[Operator]) -> dict[str, int]:
    """A scope stands for the last result that is computed in it, and a tensor's own name comes before any scope."""
    results = [(operator.name, operator.outputs[0]) for operator in operators if operator.outputs]
    scopes = {scope: at for name, at in results for scope in _scopes(name)}
    numbered = {f"{op.name}:{index}": at for op in operators for index, at in enumerate(op.outputs)}
    own = {tensor["name"]: at for at, tensor in enumerate(tensors) if tensor["name"]}
    return scopes | numbered | own | dict(results)


def _scopes(name: str) -> Iterator[str]:
    """TensorFlow's converter joins the names of the ops that it fuses with semicolons."""
    yield name.rpartition("/")[0]
    for part in name.split(";"):
        steps = part.split("/")
        yield from ("/".join(steps[:count]) for count in range(1, len(steps) + 1))


def _find(model: Table, name: str, names: Mapping[str, int], side: str) -> int:
    if name and name in names:
        return names[name]
    for index in range(len(model["subgraphs"])):
        if any(name in (op.name, *_scopes(op.name)) for op in operators_of(model, index)):
            raise Error(f"{name} is inside a loop, a branch or another signature. Cut outside it, or use --signature.")
    raise Error(
        f"the model has no {side} {name!r}.{did_you_mean(name, names) or ' `tfkiln inspect` lists its layers.'}"
    )


def needed_operators(operators: Sequence[Operator], inputs: Iterable[int], outputs: Iterable[int]) -> list[Operator]:
    """Those that compute `outputs` from `inputs`, and those that set the state which these read."""
    fed, makers = {*inputs}, {at: operator for operator in operators for at in operator.outputs}

    def variable(operator: Operator) -> object:
        handle = makers.get(operator.inputs[0])
        return tuple(handle.options.values()) if handle and handle.kind == "var_handle" else operator.inputs[0]

    writers: dict[object, list[Operator]] = {}
    for operator in operators:
        if operator.kind == "assign_variable":
            writers.setdefault(variable(operator), []).append(operator)
    pending = [makers[at] for at in outputs if at in makers and at not in fed]
    pending += [operator for operator in operators if operator.kind == "call_once"]
    needed = set()
    while pending:
        if (operator := pending.pop()) not in needed:
            needed.add(operator)
            pending += [makers[at] for at in operator.inputs if at in makers and at not in fed]
            pending += writers.get(variable(operator), ()) if operator.kind == "read_variable" else ()
    return [operator for operator in operators if operator in needed]
