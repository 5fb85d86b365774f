"""Quantises a core module. It is here, above the back ends, because calibrating and judging both run the model."""

import logging
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from tfkiln.analysis.noise import decibels
from tfkiln.errors import BlockedError, Blocker, Error, printable
from tfkiln.ir import Array, DType, Function, Module, Op, Signature, Value
from tfkiln.ir.cloning import Cloner, clone_function
from tfkiln.ir.dtypes import F32, dtype_named
from tfkiln.passes.quantize import INTEGER_MODES, WEIGHT_BITS, Reach
from tfkiln.passes.quantize.activations import ActivationQuantizer, Policy
from tfkiln.passes.quantize.ends import take_levels_at_the_ends
from tfkiln.passes.quantize.integer_forms import split_into_units, widen_float_layers
from tfkiln.passes.quantize.levels import chain_between_bytes
from tfkiln.passes.quantize.masks import soften_masks
from tfkiln.passes.quantize.ranges import observed, observed_moments
from tfkiln.passes.quantize.sensitivity import Roundings, sensitive_values
from tfkiln.passes.quantize.trained import keep_trained_ranges
from tfkiln.passes.quantize.units import INTEGER_ONLY, LAYERS, integer_operands, integer_unit
from tfkiln.passes.quantize.weights import narrow_weights
from tfkiln.passes.simplify import quantized_rules
from tfkiln.passes.simplify.dead_code import remove_dead_code
from tfkiln.runtime.calibration import Samples, samples_by_signature

_LEAST_DECIBELS = 20
"""What rounding any one tensor must leave of the outputs."""
_LEAST_GAIN = 6
_LEAST_DECIBELS_WITH_LOOPS = 32
"""What all of them together must leave, where errors add up over more iterations than calibration saw."""
_VALUES_JUDGED, _MOST_CALLS_JUDGED = 1000, 8
_FEWEST_VALUES = 500


_log = logging.getLogger("tfkiln")


def quantize(
    module: Module,
    mode: str,
    calibration: Sequence[object] = (),
    *,
    reach: Reach = "layer_inputs",
    io_type: str = "float32",
) -> None:
    """Change `module` in place."""
    has_ranges = any(op.name in ("core.fake_quant", "core.quantise") for op in module.walk())
    if mode in INTEGER_MODES and not calibration and not has_ranges:
        raise Error(f"{mode} needs sample inputs. Give them with --calibration FILE.npz, or use int8-weights.")
    reach = "throughout" if io_type != "float32" and reach == "layer_inputs" else reach
    originals = replace(module, functions=dict(module.functions))
    for key, samples in samples_by_signature(originals, calibration).items():
        signature = module.signatures[key]
        function = clone_function(originals.functions[signature.function])
        widen_float_layers(function)
        keep_trained_ranges(function)
        if mode in INTEGER_MODES:
            trials = _Trials(function, samples, Policy(reach, dtype_named(mode)))
            function = trials.best()
            if reach == "everywhere":
                _refuse_floats(function)
            _report(key, function, trials.decibels(function))
        else:
            narrow_weights(function, WEIGHT_BITS[mode], moments=_moments(function, samples) if samples.calls else None)
        if io_type != "float32":
            _take_levels_at_the_ends(function, signature, samples, dtype_named(io_type))
        module.functions[signature.function] = function


def _moments(function: Function, samples: Samples) -> dict[Op, Array]:
    watched, moments = observed_moments(function)
    samples.run(watched)
    return moments


class _Trials:
    """Calibrates a function, then makes integer versions of it and judges them on the first few samples."""

    def __init__(self, function: Function, samples: Samples, policy: Policy) -> None:
        self.function, self.samples, self.policy = function, samples, policy
        self.has_loops = any(op.name == "core.while" for op in function.walk())
        self._judged: dict[Function, float] = {}
        if policy.reach != "layer_inputs":
            split_into_units(function, policy.dtype, integer_only=policy.reach == "everywhere")
        watched, self.ranges = observed(function)
        results = samples.run(watched, doing="calibrating")
        if policy.reach == "everywhere" and (covered := soften_masks(function, self.ranges)):
            watched, self.ranges = observed(function)
            samples.run(watched, doing="calibrating with milder masks")
            self.ranges |= {value: self.ranges[value] | extra for value, extra in covered.items()}
        size = sum(array.size for result in results[:1] for array in result.values())
        self.exact = results[: min(math.ceil(_VALUES_JUDGED / max(size, 1)), _MOST_CALLS_JUDGED)]

    def best(self) -> Function:
        if not self.exact or self.policy.reach == "everywhere":
            return self._version()[0]
        return self._sparing_loops() if self.has_loops else self._sparing_sensitive_values()

    def _sparing_sensitive_values(self) -> Function:
        """An error that is spread over the whole model is not worth a few slow layers."""
        whole, roundings = self._version()
        quality = self.decibels(whole)
        if quality >= _LEAST_DECIBELS:
            return whole
        spared = sensitive_values(self.function, roundings, lambda trial: self.decibels(trial) >= _LEAST_DECIBELS)
        if not spared:
            return whole
        mixed, _ = self._version(spared)
        return mixed if self.decibels(mixed) >= quality + _LEAST_GAIN else whole

    def _sparing_loops(self) -> Function:
        """A range taken from few values would look better on these samples than it does on any others."""
        seldom_seen = [value for value, seen in self.ranges.items() if seen.count < _FEWEST_VALUES]
        for in_loops in (True, False):
            version, _ = self._version(seldom_seen, in_loops)
            if self.decibels(version) >= _LEAST_DECIBELS_WITH_LOOPS:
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
        quantizer = ActivationQuantizer(copy, ranges, spared, replace(self.policy, in_loops=in_loops))
        quantizer.run()
        quantized_rules.rules.apply(copy)
        narrow_weights(copy, 8, spared)
        done = quantizer.roundings
        return copy, {original: done[value] for original, value in cloner.values.items() if value in done}

    def decibels(self, version: Function) -> float:
        """Of the worst output. A choice among near ties may flip at no real cost, unless a loop goes on from it."""
        if version not in self._judged and self.exact:
            kinds, results = "fiub" if self.has_loops else "f", self.samples.run(version, len(self.exact))
            names = [name for name, array in self.exact[0].items() if array.dtype.kind in kinds]
            ratios = (decibels([call[name] for call in self.exact], [call[name] for call in results]) for name in names)
            self._judged[version] = min(ratios, default=math.inf)
        return self._judged.get(version, math.inf)


def _in_float(function: Function) -> list[Op]:
    """The ops that compute with floats. A layer that reads levels and writes floats does not count."""
    units = [unit for op in function.walk() if (unit := integer_unit(op)) and (unit.output or unit.weights)]
    tables = (chain_between_bytes(op) or () for op in function.walk() if op.name == "core.quantise")
    integer = {op for ops in (*tables, *(unit.ops for unit in units)) for op in ops}
    return [
        op
        for op in function.walk()
        if any(value.type.dtype.is_float for value in (*op.operands, *op.results))
        and op not in integer
        and op.kind not in ("constant", "widen_weights", "quantise", "dequantise", "return", "yield")
    ]


def _report(key: str, function: Function, quality: float) -> None:
    floats, layers = _in_float(function), [op for op in function.walk() if op.name in LAYERS]
    if slow := [str(op.location) for op in floats if op.name in LAYERS]:
        names = printable(", ".join(slow[:3])) + (" and others" if len(slow) > 3 else "")
        _log.warning(
            f"in {printable(key)}, {len(slow)} of {len(layers)} layers still compute in float, since integers have no "
            f"form for them or would lose too much: {names}"
        )
    kinds = Counter(op.location.kind or op.kind for op in floats)
    listed = printable(", ".join(f"{kind} {count}" for kind, count in kinds.most_common()))
    _log.info(f"in {printable(key)}, " + (f"these ops stay in float: {listed}" if kinds else "no op stays in float"))
    if math.isfinite(quality):
        _log.info(f"in {printable(key)}, the worst output keeps {quality:.1f} dB on the first calibration samples")


def _refuse_floats(function: Function) -> None:
    def blocker(op: Op) -> Blocker:
        what = op.location.kind or op.kind
        if (
            op.name.startswith("core.")
            and len(op.results) == 1
            and op.result.type.dtype == F32
            and integer_operands(op)
        ):
            remedy = "Give --calibration samples that reach it with finite values, or leave out --integer-only."
            return Blocker(str(op.location), f"calibration found no finite range for {what}.", remedy)
        remedy = "Leave out --integer-only to keep it in float, or cut the model with --input and --output."
        return Blocker(str(op.location), f"{what} has no integer form.", remedy)

    if floats := _in_float(function):
        raise BlockedError("using integers only", map(blocker, floats))
    function.attrs[INTEGER_ONLY] = True


def _take_levels_at_the_ends(function: Function, signature: Signature, samples: Samples, dtype: DType) -> None:
    watched, ranges = observed(function, [*function.arguments, *function.results])
    samples.run(watched, doing="measuring the inputs and outputs")
    if stuck := take_levels_at_the_ends(function, signature, ranges, dtype):
        cause, remedy = "it has no finite range.", "Give samples with --calibration, or leave out --io-type."
        raise BlockedError(f"taking and giving {dtype}", [Blocker(name, cause, remedy) for name in stuck])
    quantized_rules.rules.apply(function)
    remove_dead_code(function)
