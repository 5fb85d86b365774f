"""Every way of running a model. Each gives a function from a feed to the outputs."""

from tfkiln.backends.table import BACKENDS


def _in_process(backend):
    return lambda model, scratch: model.compile(backend)


def litert_runner(path):
    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(str(path)).get_signature_runner()
    return lambda feed: runner(**feed)


def _litert(model, scratch):
    model.convert(scratch / "model.tflite")
    return litert_runner(scratch / "model.tflite")


RUNNERS = {**{key: _in_process(key) for key in reversed(BACKENDS)}, "tflite": _litert}
CHOSEN = list(RUNNERS)
