import pytest
from support import backends


@pytest.fixture(params=[["reference"], pytest.param(["xla", "native"], marks=pytest.mark.slow)], ids="+".join)
def on_host(request, monkeypatch):
    """Every back end runs a host op with the same kernel, so one of them is enough for the quick tests."""
    monkeypatch.setattr(backends, "CHOSEN", [name for name in backends.CHOSEN if name in request.param])


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(backends, "CHOSEN", [name for name in backends.CHOSEN if name != "tflite"])
