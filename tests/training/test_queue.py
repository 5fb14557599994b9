"""Queueing a step before the last one's loss is read, as on an accelerator."""

import os
import signal

import pytest
from support import assert_same_bits, metrics_of, random_ids, random_input_fn, small, text_config, trained

from gpt_mesh import Estimator, Hook
from gpt_mesh.checkpoint.source import Progress
from gpt_mesh.mesh.programs import Mesh
from gpt_mesh.training.trainer import Trainer


class Watcher(Hook):
    """Records how many steps were queued behind each one."""

    needs_weights = False

    def begin(self, estimator):
        self.estimator, self.ahead = estimator, {}

    def after_step(self, metrics):
        self.ahead[metrics["step"]] = self.estimator.run.state.trainer.queued_steps


@pytest.fixture
def queue(monkeypatch):
    return lambda: monkeypatch.setattr(Mesh, "has_queue", True)


def test_steps_run_ahead_except_where_weights_are_saved_or_evaluated(queue):
    settings = {"train_steps": 8, "steps_per_checkpoint": 3, "steps_per_eval": 5, "device_count": 2}
    expected, watcher = Estimator(text_config("waiting", **settings)).train(), Watcher()
    queue()
    run = Estimator(text_config("ahead", **settings)).train(hooks=[watcher])
    assert watcher.ahead == {1: 1, 2: 1, 3: 0, 4: 1, 5: 0, 6: 0, 7: 1, 8: 0}
    assert_same_bits(run, expected)
    assert metrics_of(run)[4]["eval_loss"] == metrics_of(expected)[4]["eval_loss"]
    ids = random_ids(1, 8)
    first, second = (
        Estimator.load(f"{name}/checkpoint-00000003").logits(ids) for name in ("ahead", "waiting")
    )
    assert (first == second).all()


def test_a_hook_gets_the_weights_of_its_step_unless_it_waives_them(queue):
    watcher = Watcher()
    watcher.needs_weights = Hook.needs_weights
    queue()
    Estimator(small()).train(random_input_fn, hooks=[watcher])
    assert watcher.ahead == {1: 0, 2: 0, 3: 0}


def test_after_a_signal_the_queued_step_is_logged_and_saved(one_device, queue):
    class Interrupt(Watcher):
        def after_step(self, metrics):
            if metrics["step"] == 2:
                os.kill(os.getpid(), signal.SIGTERM)

    expected = one_device.run()
    queue()
    with pytest.raises(SystemExit):
        Estimator(small(train_steps=9, model_path="run")).train(random_input_fn, hooks=[Interrupt()])
    assert_same_bits(Estimator.load("run"), expected)


def test_after_a_hooks_error_the_queued_step_is_not_taken_twice(one_device, queue):
    class Failing(Watcher):
        def after_step(self, metrics):
            raise ZeroDivisionError

    expected, estimator = one_device.run(), Estimator(small())
    queue()
    with pytest.raises(ZeroDivisionError):
        estimator.train(random_input_fn, hooks=[Failing()])
    assert_same_bits(estimator.train(random_input_fn), expected)


def test_a_dataset_that_ends_loses_no_queued_step(one_device, queue):
    expected = one_device.run()
    queue()
    assert_same_bits(Estimator(small(train_steps=9)).train(lambda p: random_input_fn(p).take(13)), expected)


def test_float16_overflows_and_doublings_change_no_bit(queue, monkeypatch):
    monkeypatch.setattr("gpt_mesh.training.state.Progress", lambda: Progress(loss_scale=2.0**18))
    monkeypatch.setattr("gpt_mesh.training.loss_scale._STEPS_TO_DOUBLE", 3)
    expected, dropped, abandon = trained(precision="float16", train_steps=16), [], Trainer.abandon
    monkeypatch.setattr(Trainer, "abandon", lambda self: dropped.append(abandon(self)) or dropped[-1])
    queue()
    run = trained(precision="float16", train_steps=16)
    assert sum(dropped) >= 2
    assert_same_bits(run, expected)
    assert run.run.state.progress == expected.run.state.progress
