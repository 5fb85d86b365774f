"""TFLite as a target."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tfkiln.backends.target import Exporter, option
from tfkiln.errors import check_choice

if TYPE_CHECKING:
    from tfkiln.ir import Module
    from tfkiln.rewrite.passes import Pass


@dataclass(frozen=True, kw_only=True)
class TFLite(Exporter):
    key = "tflite"
    suffixes = (".tflite",)
    needs_ranks = True
    integer_reach = "throughout"
    has_integer_io = True

    profile: str | None = option(None, "`micro` keeps to what TFLite Micro runs.")
    state: str = option("variables", "`io` makes variables inputs and outputs.")
    checks: bool = option(True, "leave out run-time checks.")
    narrow_float64: bool = option(False, "compute float64 in float32.")
    fuse_lstm: bool = option(False, "write the fused LSTM op.")
    allow_select_tf_ops: bool = option(False, "write Flex ops.")
    allow_custom_ops: bool = option(False, "write custom ops.")
    legalize_custom_tensor_list_ops: bool = option(False, "write lists as LiteRT's custom ops.")
    strip_debug_info: bool = option(False, "drop internal names.")

    def __post_init__(self) -> None:
        check_choice("way to hold state called", self.state, ["variables", "io"])
        if self.profile is not None:
            check_choice("profile", self.profile, ["micro"])

    @property
    def is_micro(self) -> bool:
        return self.profile == "micro"

    @property
    def keeps_unknown_ops(self) -> bool:
        return self.allow_custom_ops or self.allow_select_tf_ops or self.legalize_custom_tensor_list_ops

    def tf_passes(self) -> list[Pass]:
        from tfkiln.tf.passes.custom_lists import keep_lists_custom

        return [keep_lists_custom] if self.legalize_custom_tensor_list_ops else []

    def write(self, module: Module, path: Path) -> None:
        from tfkiln.backends.tflite.writer import write_tflite

        write_tflite(module, path, self)
