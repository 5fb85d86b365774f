"""Finds the parts of a core function that a hand-written kernel computes, and calls the kernels instead."""

from tfkiln.backends.native.select.calls import KERNEL, KernelCall, scratch_floats
from tfkiln.backends.native.select.selection import select_kernels

__all__ = ["KERNEL", "KernelCall", "scratch_floats", "select_kernels"]
