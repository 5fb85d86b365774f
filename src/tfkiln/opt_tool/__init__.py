"""`tfkiln opt`: runs passes on MLIR text. They are the compiler's own (`pipeline_flags.py`), or those of `tf_opt`."""

from tfkiln.opt_tool.driver import run

__all__ = ["run"]
