"""Quantises a core module. It is here, above the back ends, because calibrating and judging both run the model."""

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from tfkiln.analysis.noise import decibels
from tfkiln.errors import BlockedError, Blocker, Error, printable
from tfkiln.ir import Array, Function, Module, Op, Signature, Value
from tfkiln.ir.cloning import Cloner, clone_function
from tfkiln.passes.quantize import WEIGHT_BITS
from tfkiln.passes.quantize.activations import ActivationQuantizer
from tfkiln.passes.quantize.ends import take_int8_at_the_ends
from tfkiln.passes.quantize.ranges import observed, observed_moments
from tfkiln.passes.quantize.sensitivity import Roundings, sensitive_values
from tfkiln.passes.quantize.trained import keep_trained_ranges
from tfkiln.passes.quantize.units import INTEGER_ONLY, LAYERS, integer_unit, split_into_units
from tfkiln.passes.quantize.weights import narrow_weights
from tfkiln.passes.simplify.dead_code import remove_dead_code
from tfkiln.runtime.calibration import Samples, samples_by_signature

_LEAST_DECIBELS = 20
"""What rounding any one tensor must leave of the outputs."""
_LEAST_GAIN = 6
_LEAST_DECIBELS_WITH_LOOPS = 32
"""What all of them together must leave, where errors add up over more iterations than calibration saw."""
_VALUES_JUDGED, _MOST_CALLS_JUDGED = 1000, 8
_FEWEST_VALUES = 500


def quantize(
    module: Module,
    mode: str,
    calibration: Sequence[object] = (),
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
            function = _Trials(function, samples, throughout or integer_only or io_type == "int8", integer_only).best()
        else:
            narrow_weights(function, WEIGHT_BITS[mode], moments=_moments(function, samples) if samples.calls else None)
        if integer_only:
            _refuse_floats(function)
        elif mode == "int8":
            _report_float_layers(key, function)
        if io_type == "int8":
            _make_ends_int8(function, signature, samples)
        module.functions[signature.function] = function


def _moments(function: Function, samples: Samples) -> dict[Op, Array]:
    watched, moments = observed_moments(function)
    samples.run(watched)
    return moments


class _Trials:
    """Calibrates a function, then makes int8 versions of it and judges them on the first few samples."""

    def __init__(self, function: Function, samples: Samples, throughout: bool, eagerly: bool) -> None:
        self.function, self.samples, self.throughout, self.eagerly = function, samples, throughout, eagerly
        self.has_loops = any(op.name == "core.while" for op in function.walk())
        if throughout:
            split_into_units(function)
        watched, self.ranges = observed(function)
        results = samples.run(watched)
        size = sum(array.size for result in results[:1] for array in result.values())
        self.exact = results[: min(math.ceil(_VALUES_JUDGED / max(size, 1)), _MOST_CALLS_JUDGED)]

    def best(self) -> Function:
        if not self.exact:
            return self._version()[0]
        return self._sparing_loops() if self.has_loops and not self.eagerly else self._sparing_sensitive_values()

    def _sparing_sensitive_values(self) -> Function:
        """An error that is spread over the whole model is not worth a few slow layers."""
        whole, roundings = self._version()
        quality = self._decibels(whole)
        if quality >= _LEAST_DECIBELS:
            return whole
        spared = sensitive_values(self.function, roundings, lambda trial: self._decibels(trial) >= _LEAST_DECIBELS)
        if not spared:
            return whole
        mixed, _ = self._version(spared)
        return mixed if self._decibels(mixed) >= quality + _LEAST_GAIN else whole

    def _sparing_loops(self) -> Function:
        """A range taken from few values would look better on these samples than it does on any others."""
        seldom_seen = [value for value, seen in self.ranges.items() if seen.count < _FEWEST_VALUES]
        for in_loops in (True, False):
            version, _ = self._version(seldom_seen, in_loops)
            if self._decibels(version) >= _LEAST_DECIBELS_WITH_LOOPS:
                return version
        narrow_weights(self.function, 8)
        return self.function

    def _version(self, spared: Collection[Value] = (), in_loops: bool = True) -> tuple[Function, Roundings]:
        """A quantised copy, and what it does to the original's values."""
        cloner = Cloner()
        copy = replace(self.function, region=cloner.region(self.function.region))
        ranges, spared = (
            {cloner[value]: seen for value, seen in self.ranges.items()},
            {cloner[value] for value in spared},
        )
        quantizer = ActivationQuantizer(copy, ranges, spared, self.throughout, in_loops, self.eagerly)
        quantizer.run()
        narrow_weights(copy, 8, spared)
        done = quantizer.roundings
        return copy, {original: done[value] for original, value in cloner.values.items() if value in done}

    def _decibels(self, version: Function) -> float:
        """Of the worst output. A choice among near ties may flip at no real cost, unless a loop goes on from it."""
        kinds, results = "fiub" if self.has_loops else "f", self.samples.run(version, len(self.exact))
        names = [name for name, array in self.exact[0].items() if array.dtype.kind in kinds]
        ratios = (decibels([call[name] for call in self.exact], [call[name] for call in results]) for name in names)
        return min(ratios, default=math.inf)


def _report_float_layers(key: str, function: Function) -> None:
    layers = [op for op in function.walk() if op.name in LAYERS]
    if floats := [str(op.location) for op in layers if not integer_unit(op)]:
        names = printable(", ".join(floats[:3])) + (" and others" if len(floats) > 3 else "")
        logging.getLogger("tfkiln").warning(
            f"in {printable(key)}, {len(floats)} of {len(layers)} layers still compute in float, since int8 has no "
            f"form for them or would lose too much: {names}"
        )


def _refuse_floats(function: Function) -> None:
    units = [unit for op in function.walk() if (unit := integer_unit(op)) and unit.output]
    integer = {op for unit in units for op in (unit.op, unit.result.op)}
    remedy = "Leave out --integer-only to keep it in float, or cut the model with --input and --output."
    blockers = [
        Blocker(str(op.location), f"{op.location.kind or op.kind} has no int8 form, or would lose too much.", remedy)
        for op in function.walk()
        if any(value.type.dtype.is_float for value in (*op.operands, *op.results))
        and op not in integer
        and op.kind not in ("constant", "widen_weights", "quantise", "dequantise", "return", "yield")
    ]
    if blockers:
        raise BlockedError("using integers only", blockers)
    function.attrs[INTEGER_ONLY] = True


def _make_ends_int8(function: Function, signature: Signature, samples: Samples) -> None:
    watched, ranges = observed(function)
    samples.run(watched)
    if stuck := take_int8_at_the_ends(function, signature, ranges):
        cause, remedy = "it has no finite range.", "Give samples with --calibration, or leave out --io-type int8."
        raise BlockedError("taking and giving int8", [Blocker(name, cause, remedy) for name in stuck])
    remove_dead_code(function)
