"""What a process that lives long needs: calls that stop, shared threads, memory that comes back, and forks."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
import tensorflow as tf
from support.core_programs import executable

import tfkiln
from tfkiln import core
from tfkiln.cancellation import Cancellation, CancelledError
from tfkiln.ir.dtypes import F32
from tfkiln.locks import forks_held_off, new_lock


class Endless(tf.Module):
    """Each loop runs for ever on numbers below 2, and not at all on others."""

    def __init__(self):
        self.calls = tf.Variable(0.0)

    def loop(self, x, step=tf.sin):
        return tf.while_loop(lambda y: tf.reduce_max(y) < 2, lambda y: [tf.reshape(step(y), tf.shape(y))], [x])[0]

    def scalar(self, x):
        return {"y": self.loop(x[0, 0]) + self.calls.assign_add(1)}

    def rows(self, x):
        return {"y": self.loop(x, lambda y: tf.tanh(y @ tf.ones([8, 8])))}

    def host(self, x):
        return {"y": self.loop(x, lambda y: tf.strings.to_number(tf.io.decode_compressed(tf.as_string(tf.sin(y)))))}


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """Gives a fresh way to run one signature."""
    folder, module = tmp_path_factory.mktemp("endless"), Endless()
    spec = tf.TensorSpec([None, 8], name="x")
    signatures = {key: tf.function(getattr(module, key), [spec]) for key in ("scalar", "rows", "host")}
    tf.saved_model.save(module, str(folder / "saved"), signatures)
    tfkiln.load(folder / "saved", signature="scalar").convert(folder / "net", to="c", cpu="native")

    def runner(way, key):
        if way == "library":
            return tfkiln.load_library(folder / "net")
        return tfkiln.load(folder / "saved", signature=key).compile(way)

    return runner


@contextmanager
def ctrl_c_soon():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, before)


ENDING, ENDLESS = np.full((4, 8), 2, np.float32), np.ones((4, 8), np.float32)
WAYS = [
    *((backend, key) for backend in ("native", "xla") for key in ("scalar", "rows", "host")),
    ("library", "scalar"),
    ("reference", "scalar"),
]


@pytest.mark.parametrize(("way", "key"), WAYS)
def test_ctrl_c_and_deadlines_stop_a_loop_and_change_no_variable(endless, way, key):
    run = endless(way, key)
    first = run(x=ENDING)["y"]
    with pytest.raises(KeyboardInterrupt), ctrl_c_soon():
        run(x=ENDLESS)

    def with_deadline():
        with Cancellation(seconds=0.05).applied():
            run(x=ENDLESS)

    with ThreadPoolExecutor(1) as pool, pytest.raises(CancelledError):
        pool.submit(with_deadline).result()
    np.testing.assert_array_equal(run(x=ENDING)["y"], first + (key == "scalar"))


def in_forked_child(check):
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


def test_a_child_forked_during_a_stateful_call_can_call(endless):
    run, cancellation = endless("native", "scalar"), Cancellation()

    def call():
        with pytest.raises(CancelledError), cancellation.applied():
            run(x=ENDLESS)

    (caller := threading.Thread(target=call)).start()
    time.sleep(0.05)
    succeeded = in_forked_child(lambda: run(x=ENDING)["y"] == 3)
    cancellation.cancel()
    caller.join()
    assert succeeded


@pytest.mark.filterwarnings("ignore:os.fork")
def test_a_child_forked_after_xla_has_started_can_call_and_compile(endless):
    run, large = endless("xla", "rows"), np.full((100_000, 8), 2, np.float32)
    run(x=large)
    assert in_forked_child(lambda: all((each(x=large)["y"] == 2).all() for each in (run, endless("xla", "rows"))))


def test_a_fork_waits_for_a_change_that_is_under_way():
    lock, halves, has_begun = new_lock(), [], threading.Event()

    def change():
        with lock:
            halves.append(1)
            has_begun.set()
            time.sleep(0.05)
            halves.append(2)

    threading.Thread(target=change).start()
    has_begun.wait()
    assert in_forked_child(lambda: lock.acquire() and halves == [1, 2])


def test_threads_that_keep_compiling_do_not_starve_a_fork():
    has_forked, rounds = threading.Event(), []

    def compile_again_and_again():
        while not has_forked.is_set() and len(rounds) < 300:
            with forks_held_off(gives_way=True), forks_held_off(gives_way=True):
                rounds.append(time.sleep(0.01))

    with ThreadPoolExecutor(3) as pool:
        for _ in range(3):
            pool.submit(compile_again_and_again)
        time.sleep(0.02)
        assert in_forked_child(lambda: len(rounds) < 300)
        has_forked.set()


def large_temporary(b, x):
    wide = core.cumulative(x[:, None] * b.constant(np.arange(256), F32), "sum", 1)
    return core.reduce(wide * core.reverse(wide, [0]), "max", [0, 1])


def test_models_and_overlapping_calls_share_one_set_of_workers():
    x, process = np.ones(2000, np.float32), psutil.Process()
    runs = [executable(large_temporary, x, backend="native", threads=4).call for _ in range(3)]
    before, (expected,) = process.num_threads(), runs[0](x)
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda run: run(x)[0], runs * 20)) == [expected] * 60
        assert process.num_threads() - before <= 6 + max(4, os.cpu_count()) - 1


@pytest.mark.parametrize(("large_calls", "small_calls", "callers"), [(1, 0, 1), (3, 5, 1), (12, 70, 3)])
def test_memory_comes_back_after_large_calls(large_calls, small_calls, callers):
    large, process = np.ones(50_000, np.float32), psutil.Process()
    run = executable(large_temporary, large, backend="native").call
    before = process.memory_info().rss
    with ThreadPoolExecutor(callers) as pool:
        list(pool.map(run, [large] * large_calls))
    if large_calls > 1:
        assert process.memory_info().rss - before > 40e6, "calls of one size keep their memory"
    for _ in range(small_calls):
        run(large[:10])
    assert process.memory_info().rss - before < 20e6


@pytest.mark.parametrize(
    "program",
    [
        lambda x: core.cumulative(x, "sum", 1),
        lambda x: core.transpose(x, [0, 2, 1]) + 1,
        lambda x: core.reduce(x, "sum", [2]),
        lambda x: core.reduce(core.transpose(x, [0, 2, 1]), "max", [0, 1, 2]),
        lambda x: core.matmul(x, core.transpose(x, [0, 2, 1])),
    ],
)
def test_an_empty_tensor_with_a_huge_size_takes_no_time(program):
    x = np.zeros((1 << 40, 0, 3), np.float32)
    (y,) = executable(lambda b, x: program(x), x, backend="native").call(x)
    assert y.size == 0 or y == -np.inf
