"""Sample inputs: which signature each is for, and running versions of that signature's function on them."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from tfkiln.backends.reference.target import Reference
from tfkiln.errors import Error, check_choice
from tfkiln.ir import Array, Function, Module, Stage, TensorType
from tfkiln.ir.dtypes import plain_dtype
from tfkiln.runtime.compiled import Compiled
from tfkiln.runtime.feeds import as_array, gather_feed, whole_feed
from tfkiln.runtime.jit import Jit

Feed: TypeAlias = Mapping[str, Any]

_SECONDS_BETWEEN_REPORTS = 2


def interpreted(core_module: Module) -> Compiled:
    """On the reference back end, op for op as it stands."""
    return Compiled(Jit(replace(core_module, stage=Stage.OPTIMISED), Reference()), Reference.key)


@dataclass(frozen=True)
class Samples:
    """The calls of one signature."""

    module: Module
    key: str
    calls: Sequence[Feed]

    def run(self, function: Function, most: int | None = None, doing: str = "") -> list[dict[str, Array]]:
        """Interpret `function` in place of the signature's own, on the calls in order and from the saved state.

        Given what it is `doing`, it logs its progress now and then.
        """
        compiled = interpreted(replace(self.module, functions=self.module.functions | {function.name: function}))
        results, calls, due = [], self.calls[:most], 0.0
        for number, call in enumerate(calls, 1):
            if doing and time.monotonic() >= due:
                logging.getLogger("tfkiln").info(f"{doing}: sample {number} of {len(calls)}")
                due = time.monotonic() + _SECONDS_BETWEEN_REPORTS
            results.append(compiled.signatures[self.key](call))
        return results


def samples_by_signature(module: Module, samples: Sequence[Any]) -> dict[str, Samples]:
    """A sample is a dict, a list in the order of the inputs, a sole input's array, or a signature's key and a dict.

    One without a key goes to each signature that it fits.
    """
    calls: dict[str, list[Feed]] = {key: [] for key in module.signatures}
    for number, sample in enumerate(samples, 1):
        keys = list(module.signatures)
        if isinstance(sample, tuple) and len(sample) == 2 and isinstance(sample[1], Mapping):
            check_choice("signature", sample[0], keys)
            keys, sample = [sample[0]], sample[1]
        taken, refusals = False, []
        for key in keys:
            try:
                calls[key] += _calls(module, key, _as_feed(sample, module.signatures[key].inputs))
                taken = True
            except Error as error:
                refusals.append(f"for {key}, {error}" if len(calls) > 1 else str(error))
        if not taken:
            raise Error(f"calibration feed {number} does not fit: {' '.join(refusals)}")
    _check_values([array for some in calls.values() for call in some for array in call.values()])
    return {key: Samples(module, key, some) for key, some in calls.items()}


def _as_feed(sample: Any, inputs: Sequence[str]) -> Feed:
    if not isinstance(sample, list | tuple):
        return whole_feed(sample, {}, inputs)
    if len(sample) != len(inputs):
        raise Error(f"it lists {len(sample)} values, but the inputs are {', '.join(inputs)}. Give a dict by name.")
    return dict(zip(inputs, sample, strict=True))


def _calls(module: Module, key: str, feed: Feed) -> list[Feed]:
    signature = module.signatures[key]
    declared = (argument.type for argument in module.functions[signature.function].arguments)
    types = {
        name: TensorType(plain_dtype(type.dtype), type.dims)
        for name, type in zip(signature.inputs, declared, strict=False)
    }
    stacks = {
        name: _stack(as_array(name, feed[name], types[name].dtype), types[name]) for name in types if name in feed
    }
    counts = {len(stack) for stack in stacks.values()} - {1} or {1}
    if len(counts) > 1:
        raise Error(f"its inputs hold different numbers of samples, {sorted(counts)}. Give as many of each.")
    calls = [{**feed, **{name: stack[at % len(stack)] for name, stack in stacks.items()}} for at in range(*counts)]
    return [dict(zip(types, gather_feed(call, types, signature.defaults), strict=True)) for call in calls]


def _stack(array: Array, type: TensorType) -> Array:
    """One entry for each call. Several are held along a new first axis, or in a multiple of a fixed batch."""
    if type.dims is not None and array.size:
        if array.ndim == len(type.dims) + 1:
            return array
        batch = type.dims[0] if array.ndim == len(type.dims) > 0 else None
        if isinstance(batch, int) and batch > 0 and len(array) % batch == 0:
            return array.reshape(-1, batch, *array.shape[1:])
    return array[None]


def _check_values(arrays: Sequence[Array]) -> None:
    remedy = "Give inputs like those that the model will meet."
    if any(array.dtype.kind == "f" and np.isnan(array).any() for array in arrays):
        raise Error(f"the calibration inputs hold NaN, which has no range. {remedy}")
    if arrays and not any(np.count_nonzero(array) for array in arrays):
        raise Error(f"the calibration inputs are all empty or zero, so they show no ranges. {remedy}")
