import os
import random
import time

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# TensorFlow turns oneDNN on for some CPUs, and its kernels round differently. The oracle is the same on every machine.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
pytest.register_assert_rewrite("support")


def pytest_addoption(parser):
    parser.addoption("--backends", help="the back ends that the op harness runs, with commas between; by default all")
    parser.addoption("--gradients", action="store_true", help="have the op harness compare gradients, not values")
    parser.addoption("--shuffle", metavar="SEED", help="run the tests in an order that this seed decides")
    parser.addoption("--seconds", type=float, help="start no test after this long")


def pytest_configure(config):
    if chosen := config.getoption("--backends"):
        from support import backends

        backends.CHOSEN[:] = chosen.split(",")
    if config.getoption("--gradients"):
        from support import harness, tape

        harness.agrees = tape.gradients_agree


def pytest_collection_modifyitems(config, items):
    if seed := config.getoption("--shuffle"):
        random.Random(seed).shuffle(items)


_STARTED = time.monotonic()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if (seconds := item.config.getoption("--seconds")) and time.monotonic() - _STARTED > seconds:
        pytest.skip("the time is up")
