"""The gradient of one signature, as a module of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tfkiln.analysis.bounds import Bounds
from tfkiln.autodiff.activity import active_values, is_differentiable
from tfkiln.autodiff.adjoints import Adjoints
from tfkiln.autodiff.backward import backward
from tfkiln.autodiff.checkpoints import checkpoint_loops
from tfkiln.autodiff.marks import close_regions
from tfkiln.autodiff.protocol import RULES
from tfkiln.autodiff.replay import Replay
from tfkiln.core import conform
from tfkiln.errors import Error, did_you_mean
from tfkiln.ir import OPEN, Function, Module, Signature, TensorType, Value
from tfkiln.ir.cloning import clone_function
from tfkiln.ir.specs import PURE, register_spec
from tfkiln.passes.legalise import legalise
from tfkiln.passes.optimise import CLEAN_UP, LOOP_OPTIMISATIONS, lift_projections
from tfkiln.passes.simplify.dead_code import remove_dead_code, remove_dead_functions
from tfkiln.rewrite.rebuild import start_rebuilding

PREFIX = "grad_"

# These are renamed while the function is simplified, so that no rewrite knows them. One would drop `stop_gradient`,
# and another may swap the operands of `max` and `min`, whose order decides where a tie's gradient goes.
_PROTECTED = {f"core.{kind}": f"core.protected_{kind}" for kind in ("stop_gradient", "max", "min")}
for _name in _PROTECTED.values():
    register_spec(_name, PURE)


def differentiate(
    module: Module,
    signature: str,
    of: Sequence[str],
    wrt: Sequence[str],
    output_gradients: bool = False,
    checkpoint_within: Mapping[str, int] | None = None,
) -> Module:
    """`module` is core that has not been optimised, and `wrt` names inputs, or variables that were not frozen.

    The result has that one signature. It gives the outputs in `of`, then `grad_NAME` for each name in `wrt`: the
    gradient of the sum of those outputs, each weighted by a new input `grad_OUTPUT` if `output_gradients` is set.
    Loops are checkpointed for the bounds in `checkpoint_within`. The marks stay, for a gradient of this gradient.
    """
    entry = module.signatures[signature]
    source = clone_function(module.functions[entry.function])
    close_regions(source)
    legalise(source, lambda op: op.name in RULES)
    # A lifted projection holds a row for every iteration, which would defeat checkpointing.
    _simplify(source, lifts_projections=checkpoint_within is None)
    if checkpoint_within is not None:
        checkpoint_loops(source, Bounds(source, entry.inputs, checkpoint_within))
    arguments = dict(zip((*entry.inputs, *entry.reads), source.arguments, strict=True))
    outputs = [_chosen("output", name, dict(zip(entry.outputs, source.results, strict=False))) for name in of]
    variables = [_chosen("input, or variable that this signature reads,", name, arguments) for name in wrt]
    function = _gradient_function(source, entry, outputs, variables, output_gradients)
    inputs = (*entry.inputs, *(PREFIX + name for name in of if output_gradients))
    names = (*of, *(_gradient_name(name, of) for name in wrt))
    if len(set(inputs)) < len(inputs) or len(set(names)) < len(names):
        raise Error(f"the gradient would have two tensors of one name among {[*inputs, *names]}. Name each only once.")
    differentiated = replace(
        module,
        functions=module.functions | {function.name: function},
        signatures={signature: replace(entry, inputs=inputs, outputs=names)},
        refused={},
    )
    remove_dead_functions(differentiated)
    return differentiated


def _gradient_name(name: str, outputs: Sequence[str]) -> str:
    """In the gradient of a gradient, `grad_x` may be an output already."""
    return PREFIX + PREFIX + name if PREFIX + name in outputs else PREFIX + name


def _simplify(function: Function, lifts_projections: bool) -> None:
    """A loop records less once its buffers have a fixed size and its invariants are hoisted."""
    for op in function.walk():
        if op.name in _PROTECTED and is_differentiable(op.result):
            op.name = _PROTECTED[op.name]
    for run in (*CLEAN_UP, *LOOP_OPTIMISATIONS):
        run(function)
    if lifts_projections:
        lift_projections(function)
    remove_dead_code(function)
    names = {protected: name for name, protected in _PROTECTED.items()}
    for op in function.walk():
        op.name = names.get(op.name, op.name)


def _chosen(what: str, name: str, values: dict[str, Value]) -> Value:
    if name not in values:
        raise Error(f"there is no {what} {name!r}.{did_you_mean(name, values)} Choose from {list(values)}.")
    if not is_differentiable(values[name]) or values[name].type.dims is None:
        raise Error(f"{name!r} is {values[name].type}, and a gradient needs floats of a known rank. Leave it out.")
    return values[name]


def _with_open_sizes(type: TensorType) -> TensorType:
    return replace(type, dims=tuple(dim if isinstance(dim, int) else OPEN for dim in type.shape))


def _gradient_function(
    source: Function, entry: Signature, outputs: list[Value], variables: list[Value], output_gradients: bool
) -> Function:
    """Its arguments are the inputs, then the outputs' gradients if they are fed, then the variables."""
    types, count = [argument.type for argument in source.arguments], len(entry.inputs)
    weight_types = [_with_open_sizes(output.type) for output in outputs if output_gradients]
    b, arguments = start_rebuilding(source, [*types[:count], *weight_types, *types[count:]])
    function, weights = b.function, arguments[count : count + len(weight_types)]
    function.attrs = dict(source.attrs)
    replay = Replay(b, active_values(variables))
    results = replay.block(source.body, *arguments[:count], *arguments[count + len(weights) :])
    adjoints = Adjoints(replay)
    for index, output in enumerate(outputs):
        shape = replay[output].shape
        seed = (
            conform(weights[index], shape, "an output's gradient") if weights else b.full(shape, 1, output.type.dtype)
        )
        adjoints.add(output, seed)
    backward(source.body, adjoints)
    given = [*(replay[output] for output in outputs), *map(adjoints.total, variables)]
    b.insert("func.return", [*given, *results[len(entry.outputs) :]])
    remove_dead_code(function)
    return function
