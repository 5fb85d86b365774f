"""Ops that compute nothing."""

from collections.abc import Sequence
from typing import Any

from tfkiln import core
from tfkiln.core import Builder, Lowered, Tensor
from tfkiln.errors import UnsupportedError
from tfkiln.ir import OPEN, Array, DType, Op, PartialShape
from tfkiln.ir.dtypes import I32, VARIANT
from tfkiln.tf.lowering import lowers


@lowers("Const", "HostConst")
def constant(b: Builder, *, value: Array, dtype: DType) -> Tensor:
    if dtype == VARIANT:
        raise UnsupportedError("this constant holds a variant.", "Build the value with ops instead.")
    return b.constant(value)


@lowers("Identity", "Snapshot", "DeepCopy", "Copy", "CopyHost", "GuaranteeConst", "PlaceholderWithDefault")
@lowers("DebugGradientIdentity", "DebugIdentity", "DebugIdentityV2", "DebugIdentityV3", "XlaSharding")
def identity(b: Builder, x: Lowered) -> Lowered:
    return x


@lowers("IdentityN", "XlaOptimizationBarrier")
def identities(b: Builder, values: list[Lowered]) -> list[Lowered]:
    return values


@lowers("StopGradient", "PreventGradient")
def stop_gradient(b: Builder, x: Lowered) -> Lowered:
    return core.stop_gradient(x) if isinstance(x, Tensor) else x


@lowers("FakeParam")
def unused(b: Builder, *, dtype: DType, shape: PartialShape) -> Tensor:
    """What one arm of a branch gives in place of a value that only the other's gradient reads."""
    return b.zeros([0 if dim == OPEN else dim for dim in shape.dims or ()], dtype)


@lowers("DeviceIndex")
def device_index(b: Builder, *, device_names: Sequence[str]) -> Tensor:
    """Picks the version of a function that was written for a CPU, or else the default, which comes last."""
    return b.constant([*device_names, "CPU"].index("CPU"), I32)


@lowers("NoOp")
def nothing(b: Builder) -> None:
    return None


@lowers("Placeholder", "PlaceholderV2")
def unfed(b: Builder, *, op: Op) -> Any:
    raise UnsupportedError("this placeholder is not among the inputs.", f"Add --input {op.location.layer}:0.")
