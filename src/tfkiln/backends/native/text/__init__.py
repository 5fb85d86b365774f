"""Strings and records in native code.

`lowering.py` replaces each TensorFlow op on strings with calls of the C in `kernels/`, and `handles.py` then turns the
strings themselves into 64-bit integers, so the rest of the back end never sees one. `kernels/text.h` describes those
handles. `crossing.py` passes strings between Python and a compiled function, and needs none of the compiler.
"""
