"""Generates C, to run in this process or to ship as a library.

`stages.py` takes core through kernel selection (select/), loop fusion (schedule/) and bufferisation (bufferize/).
codegen/ then writes the C, which calls the hand-written code in kernels/ and support/.
"""
