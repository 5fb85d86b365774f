"""`tfkiln opt`: the compiler's passes on MLIR text, under the flags that `tf-opt` has for them."""

from tfkiln.tf_opt.driver import run

__all__ = ["run"]
