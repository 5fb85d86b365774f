"""Quantises a core module. It is here, above the back ends, because calibrating and judging both run the model."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from tfkiln.analysis.noise import decibels
from tfkiln.errors import BlockedError, Blocker, Error
from tfkiln.ir import Array, Function, Module, Value
from tfkiln.ir.cloning import Cloner, clone_function
from tfkiln.runtime.calibration import Feed, Samples, samples_by_signature
from tfkiln.transforms.dead_code import remove_dead_code
from tfkiln.transforms.quantise import WEIGHT_BITS
from tfkiln.transforms.quantise.activations import ActivationQuantiser, take_int8_at_the_ends
from tfkiln.transforms.quantise.ranges import Range, observed
from tfkiln.transforms.quantise.sensitivity import Roundings, sensitive_values
from tfkiln.transforms.quantise.trained import keep_trained_ranges
from tfkiln.transforms.quantise.units import integer_unit
from tfkiln.transforms.quantise.weights import narrow_weights

_LEAST_DECIBELS = 20
"""What rounding any one tensor must leave of the outputs."""
_LEAST_DECIBELS_WITH_LOOPS = 30
"""What all of them together must leave, where errors add up over more turns than calibration may have seen."""
_VALUES_JUDGED, _MOST_CALLS_JUDGED = 1000, 8


def quantise(
    module: Module,
    mode: str,
    calibration: Sequence[Feed] = (),
    *,
    throughout: bool = False,
    integer_only: bool = False,
    io_type: str = "float32",
) -> None:
    """Change `module` in place.

    `throughout` keeps int8 between layers, which TFLite needs. Without it, layers read int8 and write float.
    """
    if mode == "int8" and not calibration and not any(op.name == "core.fake_quant" for op in module.walk()):
        raise Error("int8 needs sample inputs. Give them with --calibration FILE.npz, or use int8-weights.")
    originals = replace(module, functions=dict(module.functions))
    for key, samples in samples_by_signature(originals, calibration).items():
        signature = module.signatures[key]
        function = clone_function(originals.functions[signature.function])
        keep_trained_ranges(function)
        if mode == "int8":
            function = _calibrated(function, samples, throughout or integer_only or io_type == "int8", integer_only)
        else:
            narrow_weights(function, WEIGHT_BITS[mode])
        if integer_only:
            _refuse_floats(function)
        if io_type == "int8":
            _make_ends_int8(function, signature.inputs, signature.outputs)
        module.functions[signature.function] = function


def _calibrated(function: Function, samples: Samples, throughout: bool, eagerly: bool) -> Function:
    watched, ranges = observed(function)
    exact = _enough(samples.run(watched))
    has_loops = any(op.name == "core.while" for op in function.walk())

    def quality(trial: Function) -> float:
        # A choice among near ties may flip at no real cost, unless a loop goes on from it.
        return _worst_decibels(exact, samples.run(trial, len(exact)), "fiub" if has_loops else "f")

    result, roundings = _with_int8(function, ranges, throughout=throughout, eagerly=eagerly)
    if not exact:
        return result
    if eagerly or not has_loops:
        floats = sensitive_values(function, roundings, lambda trial: quality(trial) >= _LEAST_DECIBELS)
        return _with_int8(function, ranges, floats, throughout=throughout, eagerly=eagerly)[0] if floats else result
    if quality(result) >= _LEAST_DECIBELS_WITH_LOOPS:
        return result
    result, _ = _with_int8(function, ranges, throughout=throughout, in_loops=False)
    if quality(result) >= _LEAST_DECIBELS_WITH_LOOPS:
        return result
    narrow_weights(function, 8)
    return function


def _with_int8(
    function: Function, ranges: Mapping[Value, Range], floats: Collection[Value] = (), **options: bool
) -> tuple[Function, Roundings]:
    """A quantised copy that spares the values in `floats`, and what it does to the original's other values."""
    cloner = Cloner()
    copy = replace(function, region=cloner.region(function.region))
    spared = {cloner[value] for value in floats}
    quantiser = ActivationQuantiser(copy, {cloner[value]: seen for value, seen in ranges.items()}, spared, **options)
    quantiser.run()
    narrow_weights(copy, 8, spared)
    done = quantiser.roundings
    return copy, {original: done[value] for original, value in cloner.values.items() if value in done}


def _enough(results: Sequence[dict[str, Array]]) -> Sequence[dict[str, Array]]:
    """The first few calls' outputs: as many as it takes to judge by."""
    size = sum(array.size for result in results[:1] for array in result.values())
    return results[: min(math.ceil(_VALUES_JUDGED / max(size, 1)), _MOST_CALLS_JUDGED)]


def _worst_decibels(exact: Sequence[dict[str, Array]], approximate: Sequence[dict[str, Array]], kinds: str) -> float:
    names = [name for name, array in exact[0].items() if array.dtype.kind in kinds]
    ratios = (decibels([call[name] for call in exact], [call[name] for call in approximate]) for name in names)
    return min(ratios, default=math.inf)


def _refuse_floats(function: Function) -> None:
    units = [unit for op in function.walk() if (unit := integer_unit(op)) and unit.output]
    integer = {op for unit in units for op in (unit.op, unit.result.op)}
    remedy = "Leave out --integer-only to keep it in float, or cut the model with --input and --output."
    blockers = [
        Blocker(str(op.location), f"{op.location.kind or op.kind} has no int8 form, or would lose too much.", remedy)
        for op in function.walk()
        if any(result.type.dtype.is_float for result in op.results)
        and op not in integer
        and op.kind not in ("constant", "widen_weights", "dequantise")
    ]
    if blockers:
        raise BlockedError("using integers only", blockers)


def _make_ends_int8(function: Function, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    names, remedy = [*inputs, *outputs], "Leave out --io-type int8."
    if stuck := take_int8_at_the_ends(function, len(inputs), len(outputs)):
        cause = "an op beside it stays in float."
        raise BlockedError("taking and giving int8", [Blocker(names[index], cause, remedy) for index in stuck])
    remove_dead_code(function)
