"""Reverse-mode gradients on core, through loops, branches and lists."""

from tfkiln.passes.autodiff import arithmetic as arithmetic
from tfkiln.passes.autodiff import layout as layout
from tfkiln.passes.autodiff import linear as linear
from tfkiln.passes.autodiff.modules import differentiate

__all__ = ["differentiate"]
