"""Quantises a core module. It is here, above the back ends, because calibrating and judging both run the model."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from tfkiln.analysis.noise import decibels
from tfkiln.errors import BlockedError, Blocker, Error, check_choice
from tfkiln.ir import Array, Function, Module, Value
from tfkiln.ir.cloning import Cloner, clone_function
from tfkiln.runtime.building import FreshBuilds
from tfkiln.runtime.compiled import Compiled
from tfkiln.runtime.executables import Options
from tfkiln.transforms.dead_code import remove_dead_code
from tfkiln.transforms.quantise import trained
from tfkiln.transforms.quantise.activations import ActivationQuantiser, take_int8_at_the_ends
from tfkiln.transforms.quantise.ranges import Range, observed
from tfkiln.transforms.quantise.units import integer_unit
from tfkiln.transforms.quantise.weights import narrow_weights

Feed: TypeAlias = Mapping[str, Any]

WEIGHT_BITS = {"fp16": 16, "int8-weights": 8, "int4-weights": 4, "int8": 8}
_LEAST_DECIBELS_WITH_LOOPS = 30
_FEEDS_JUDGED = 4


def quantise(
    module: Module,
    mode: str,
    calibration: Iterable[Feed] = (),
    *,
    throughout: bool = False,
    integer_only: bool = False,
    io_type: str = "float32",
) -> None:
    """Change `module` in place. Each feed calibrates the signatures whose inputs it names.

    `throughout` keeps int8 between layers, which TFLite needs. Without it, layers read int8 and write float.
    """
    feeds = list(calibration)
    _check_request(module, mode, feeds, integer_only, io_type)
    originals = replace(module, functions=dict(module.functions))
    for key, signature in module.signatures.items():
        function = clone_function(originals.functions[signature.function])
        trained.rules.apply(function)
        if mode == "int8":
            run = _Runner(originals, key, [feed for feed in feeds if _fits(feed, module, key)])
            function = _calibrated(function, run, throughout or integer_only or io_type == "int8", integer_only)
        narrow_weights(function, WEIGHT_BITS[mode])
        if integer_only:
            _refuse_floats(function)
        if io_type == "int8":
            _make_ends_int8(function, signature.inputs, signature.outputs)
        module.functions[signature.function] = function


class _Runner:
    """Interprets other versions of one signature's function, on its feeds in order and from the saved state."""

    def __init__(self, module: Module, key: str, feeds: Sequence[Feed]) -> None:
        self.module, self.key, self.feeds = module, key, feeds

    def __call__(self, function: Function, most: int | None = None) -> list[dict[str, Array]]:
        module = replace(self.module, functions=self.module.functions | {function.name: function})
        compiled = Compiled(module, FreshBuilds(module, "reference", Options(), optimise=False))
        return [compiled.signatures[self.key](feed) for feed in self.feeds[:most]]


def _calibrated(function: Function, run: _Runner, throughout: bool, eagerly: bool) -> Function:
    """Rounding errors add up over the turns of a loop, so there the damage is measured on the outputs."""
    watched, ranges = observed(function)
    exact = run(watched)[:_FEEDS_JUDGED]
    if eagerly or not exact or not any(op.name == "core.while" for op in function.walk()):
        return _with_int8(function, ranges, throughout=throughout, eagerly=eagerly)
    for in_loops in (True, False):
        candidate = _with_int8(function, ranges, throughout=throughout, in_loops=in_loops)
        narrow_weights(candidate, 8)
        if _worst_decibels(exact, run(candidate, _FEEDS_JUDGED)) >= _LEAST_DECIBELS_WITH_LOOPS:
            return candidate
    return function


def _with_int8(function: Function, ranges: Mapping[Value, Range], **options: bool) -> Function:
    cloner = Cloner()
    copy = replace(function, region=cloner.region(function.region))
    ActivationQuantiser(copy, {cloner[value]: seen for value, seen in ranges.items()}, **options).run()
    return copy


def _worst_decibels(exact: Sequence[dict[str, Array]], approximate: Sequence[dict[str, Array]]) -> float:
    names = [name for name, array in exact[0].items() if array.dtype.kind in "fiub"]
    ratios = (decibels([call[name] for call in exact], [call[name] for call in approximate]) for name in names)
    return min(ratios, default=math.inf)


def _fits(feed: Feed, module: Module, key: str) -> bool:
    signature = module.signatures[key]
    return len(module.signatures) == 1 or {*feed, *signature.defaults} == set(signature.inputs)


def _check_request(module: Module, mode: str, feeds: Sequence[Feed], integer_only: bool, io_type: str) -> None:
    check_choice("quantisation", mode, list(WEIGHT_BITS))
    if io_type not in ("float32", "int8"):
        raise Error(f"inputs and outputs cannot be {io_type!r}. Choose float32 or int8.")
    if mode != "int8" and (feeds or integer_only or io_type == "int8"):
        raise Error(f"{mode} leaves activations in float. For --calibration, --integer-only or --io-type, use int8.")
    if mode == "int8" and not feeds and not any(op.name == "core.fake_quant" for op in module.walk()):
        raise Error("int8 needs sample inputs. Give them with --calibration FILE.npz, or use int8-weights.")
    for feed in feeds:
        if not isinstance(feed, Mapping):
            raise Error("calibration takes feeds. Give a list of dicts from input names to arrays.")
        if not any(_fits(feed, module, key) for key in module.signatures):
            raise Error(f"no signature takes the calibration inputs {sorted(feed)}. Name all the inputs of one.")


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
