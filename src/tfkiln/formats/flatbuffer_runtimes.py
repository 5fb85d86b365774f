"""Which runtimes can load a `.tflite` file. A runtime refuses a file that lists an operator version that it lacks."""

from functools import cache
from typing import NamedTuple

from tfkiln.formats.flatbuffer import Table
from tfkiln.formats.flatbuffer_tflite import BUILTINS, builtin_of

# For each release of TensorFlow 2, the operator versions that it added, as `operator:version`.
_ADDED_IN = {
    6: "add:4 mul:5 pad:4 padv2:4 reduce_prod:2 strided_slice:6 abs:4 reduce_all:1 conv_3d_transpose:1 var_handle:1 "
    "read_variable:1 assign_variable:1 broadcast_args:1",
    7: "cast:2 dequantize:5 quantize:3",
    8: "cast:3 tile:3 random_standard_normal:1 bucketize:1 where:2 random_uniform:1 multinomial:1",
    9: "conv_2d:6 cast:4 arg_max:3 arg_min:3 gelu:1 dynamic_update_slice:1",
    10: "relu_0_to_1:1 unsorted_segment_prod:1 unsorted_segment_max:1 unsorted_segment_sum:1 atan2:1",
    11: "conv_2d:7 depthwise_conv_2d:7 fully_connected:10 mul:6 unsorted_segment_min:1 sign:1",
    12: "space_to_batch_nd:4 batch_to_space_nd:4 cast:5 transpose:6 unidirectional_sequence_lstm:4 mirror_pad:3 "
    "select:3 select_v2:2 exp:2 abs:5 fill:4 sign:2",
    13: "add:5 gather:6 gather_nd:4 mul:7 topk_v2:3 transpose_conv:4 pack:4 equal:4 greater_equal:3 less:3 "
    "floor_div:3 floor_mod:2 bitcast:1 bitwise_xor:1 right_shift:1",
    14: "concatenation:4 strided_slice:7 slice:6 range:2",
    15: "conv_2d:8 cast:6 fully_connected:11 gather:7 transpose_conv:5 log:2 rsqrt:3 stablehlo_scatter:1 dilate:1 "
    "stablehlo_rng_bit_generator:1 reduce_window:1",
    16: "gather_nd:5 stablehlo_gather:1 stablehlo_add:1 stablehlo_multiply:1 stablehlo_reduce_window:1 "
    "stablehlo_maximum:1 stablehlo_minimum:1 stablehlo_pad:1",
    17: "fully_connected:12 dynamic_update_slice:2 stablehlo_composite:1",
    18: "embedding_lookup:4 fully_connected:13 dequantize:6",
    19: "cast:7 transpose:7 dynamic_update_slice:3 stablehlo_and:1 stablehlo_shift_left:1 stablehlo_case:1",
    20: "pad:5 padv2:5 dynamic_update_slice:4 sqrt:2",
    21: "cast:8 fully_connected:14 slice:7 dequantize:7 equal:5 not_equal:4 quantize:4",
    22: "add:6 concatenation:5 dequantize:8 embedding_lookup:5 fully_connected:15 mul:8 softmax:4 pad:6 padv2:6 "
    "gather:8 transpose:8 split:5 cast:9 greater:3 slice:8 sin:2 cos:2 pack:5 unpack:5 fill:5 split_v:3 reverse_v2:4 "
    "gather_nd:6 quantize:5 batch_matmul:5 broadcast_to:4 gelu:3 dynamic_update_slice:5",
}
_OLDEST = 5
"""The first release that reads signatures. Those before it are not told apart."""
_WITH_BLOCKS = 21
_LITERT = {19: "1.2", 20: "2.0", 21: "2.1", 22: "2.4"}
"""The release of LiteRT that is known to have the same operators. Its first has those of TensorFlow 2.18."""

_RANGE = BUILTINS.index("range")
WITH_OUTSIDE_BUFFERS = {"builtin_code": _RANGE, "deprecated_builtin_code": _RANGE, "version": 2}
"""An operator code as old as buffers outside the flatbuffer. A runtime from before would take those to be empty."""


class Runtime(NamedTuple):
    """`because` names what rules out the release before."""

    tensorflow: str
    litert: str
    because: list[str]


def oldest_runtime(model: Table) -> Runtime:
    needs = {}
    for code in model["operator_codes"] or ():
        kind, version = builtin_of(code), code["version"]
        needs[f"{kind.upper()} version {version}"] = _release(kind, version)
    tensors = (tensor for subgraph in model["subgraphs"] or () for tensor in subgraph["tensors"] or ())
    if any((tensor.get("quantization") or {}).get("details") for tensor in tensors):
        needs["weights with a scale for each block"] = _WITH_BLOCKS
    release = max(needs.values(), default=_OLDEST)
    because = [name for name, needed in needs.items() if needed == release != _OLDEST]
    return Runtime(f"2.{release}", _LITERT.get(release, "1.0"), because)


@cache
def _added() -> dict[str, list[tuple[int, int]]]:
    """For each operator, its versions with their releases."""
    added: dict[str, list[tuple[int, int]]] = {}
    for release, words in _ADDED_IN.items():
        for kind, version in (word.split(":") for word in words.split()):
            added.setdefault(kind, []).append((int(version), release))
    return added


def _release(kind: str, version: int) -> int:
    return max((release for first, release in _added().get(kind, ()) if first <= version), default=_OLDEST)
