"""The choices that a conversion offers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from tfkiln.errors import Error


@dataclass(frozen=True)
class Options:
    state: Literal["variables", "io"] = "variables"
    checks: bool = True
    narrow_float64: bool = False
    fuse_lstm: bool = False
    allow_select_tf_ops: bool = False
    allow_custom_ops: bool = False
    legalize_custom_tensor_list_ops: bool = False
    """It acts before lowering, in `exporting`."""
    strip_debug_info: bool = False
    bounds: Mapping[str, int] | None = None
    """Not needed: LiteRT allocates for the shapes of each call."""

    def __post_init__(self) -> None:
        if self.state not in ("variables", "io"):
            raise Error(f"there is no way to hold state called {self.state!r}. Choose from variables, io.")
