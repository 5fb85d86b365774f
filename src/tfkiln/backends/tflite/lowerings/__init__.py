"""How each core op becomes `tfl.*` ops. Importing this package fills the table."""

from tfkiln.backends.tflite.lowerings import (
    detection,
    elementwise,
    indexing,
    integers,
    layout,
    linear,
    reductions,
    signals,
)

__all__ = ["detection", "elementwise", "indexing", "integers", "layout", "linear", "reductions", "signals"]
