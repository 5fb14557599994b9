"""What a process keeps of programs and kernels that it no longer uses."""

import gc
import threading
import weakref

import numpy as np
import pytest
from support import random_ids, small
from tensorflow.python.eager import context

from gpt_mesh import Estimator
from gpt_mesh.mesh import programs, traces
from gpt_mesh.mesh.shim import drop_compiled_kernels, tf


def test_dropped_estimators_leave_no_weights_and_a_bounded_number_of_functions(monkeypatch):
    monkeypatch.setattr(traces, "_traces", {})
    monkeypatch.setattr(traces, "_forgotten", 0)
    monkeypatch.setattr(traces, "is_only_busy_thread", lambda: False)  # Other tests' kernels stay.
    monkeypatch.setattr(traces, "MOST_TRACES", 4)
    counts = []
    for width in 8, 12:
        estimator = Estimator(small(n_embd=width))
        estimator.logits(random_ids(1, 4))
        weights = weakref.ref(estimator.model.placed.weights["token_embedding"].slices[0])
        del estimator
        gc.collect()
        gc.collect()  # A function is freed only after those that call it.
        assert weights() is None
        counts.append(sum("inference" in name for name in context.context().list_function_names()))
    assert counts[0] >= counts[1]


def test_traces_that_differ_only_in_a_constant_are_forgotten_too(monkeypatch):
    monkeypatch.setattr(traces, "_traces", {})
    monkeypatch.setattr(traces, "_forgotten", 0)
    monkeypatch.setattr(traces, "MOST_TRACES", 2)
    traced = []
    times = traces.shared(lambda x, factor: traced.append(factor) or x * factor)
    assert [int(times(tf.constant(2), factor)) for factor in (1, 2, 3, 3, 1)] == [2, 4, 6, 6, 2]
    assert traced == [1, 2, 3, 1]


def test_compiled_kernels_can_be_dropped_and_come_back():
    device = tf.config.list_logical_devices("CPU")[-1].name  # One that other tests leave alone.
    double = tf.function(lambda x: 2 * x, jit_compile=True, autograph=False)
    for value in 1.0, 2.0:
        with tf.device(device):
            assert double(tf.constant(value)) == 2 * value
        assert [drop_compiled_kernels([device]) for _ in range(2)] == [1, 0]


def test_no_kernel_is_dropped_while_another_thread_might_run_it(monkeypatch):
    monkeypatch.setattr(traces, "_forgotten", traces.MOST_TRACES)
    monkeypatch.setattr(traces, "drop_compiled_kernels", lambda _: pytest.fail("dropped"))
    done = threading.Event()
    threading.Thread(target=done.wait).start()
    try:
        traces.release_kernels()
    finally:
        done.set()


def test_the_program_that_was_used_longest_ago_makes_room(monkeypatch):
    monkeypatch.setattr(programs, "MOST_PROGRAMS", 2)
    kept, made = programs.Programs(), []
    for size in 1, 2, 1, 3, 1, 2:
        kept.run("same", [np.zeros(size)], lambda size=size: made.append(size) or list)
    assert made == [1, 2, 3, 2]
