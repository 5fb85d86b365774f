"""Reverse-mode gradients, through loops, branches and lists.

`protocol.py` says what a gradient rule is, and `rules/` holds all of them. Differentiation works on core: `replay.py`
is the forward pass and `backward.py` the backward one. Where TensorFlow's gradient of an op is not the gradient of its
lowering, `tf_marks.py` wraps the op in a mark before it is lowered, and the mark (`marks.py`) carries the right one.
"""

from tfkiln.autodiff import rules as rules
from tfkiln.autodiff.marks import remove_marks
from tfkiln.autodiff.modules import differentiate
from tfkiln.autodiff.tf_marks import mark_op_gradients, mark_overrides

__all__ = ["differentiate", "mark_op_gradients", "mark_overrides", "remove_marks"]
