import math
from pathlib import Path

import numpy as np
import pytest
import transformers
from reference import Reference
from support import (
    DROPOUT,
    TWO_BY_TWO,
    command,
    metrics_of,
    perturbed,
    random_ids,
    random_input_fn,
    relative_error,
    small,
    text_config,
    trained,
)
from vocabularies import save_tokenizer

from gpt_mesh import Estimator, Hook, InputError
from gpt_mesh.checkpoint.source import Progress
from gpt_mesh.inputs import Inputs
from gpt_mesh.loaded import load
from gpt_mesh.mesh.shim import tf
from gpt_mesh.ops import random
from gpt_mesh.training.loop import Loop


def test_training_on_text_learns_and_evaluates_at_its_interval():
    run = Estimator(text_config("run", train_steps=60, steps_per_eval=25)).train()
    lines = metrics_of(run)
    assert lines[0]["loss"] == pytest.approx(math.log(257), abs=0.1)
    assert [line["step"] for line in lines if "eval_loss" in line] == [25, 50, 60]
    assert lines[-1]["eval_loss"] < 3.6
    assert lines[0].keys() >= {"step", "loss", "grad_norm", "lr", "tokens", "tokens_per_second"}


def test_hooks_see_the_run_begin_each_step_and_its_end_once_saved():
    events = []

    class Recorder(Hook):
        def begin(self, estimator):
            self.folder = Path(estimator.config.model_path)
            events.append("begin")

        def after_step(self, metrics):
            events.append(metrics["step"])

        def end(self):
            events.append(sorted(path.name for path in self.folder.glob("checkpoint-*"))[-1])

    estimator = Estimator(small())
    assert estimator.train(random_input_fn, max_steps=2, hooks=[Recorder()]) is estimator
    estimator.train(random_input_fn, hooks=[Recorder()])
    assert events == ["begin", 1, 2, "checkpoint-00000002", "begin", 3, "checkpoint-00000003"]


def test_what_a_hook_adds_is_logged_and_it_cannot_spoil_the_runs_own_fields(capsys):
    class Adder(Hook):
        def after_step(self, metrics):
            step = metrics.pop("step")
            metrics |= {"twice": np.int64(2 * step), "eval_mine": tf.constant(0.5), "eval_text": "a"}
            metrics |= {"list": np.array([1, np.nan]), "object": object()}

    lines = metrics_of(Estimator(small()).train(random_input_fn, hooks=[Adder()]))
    assert [(line["step"], line["twice"]) for line in lines] == [(1, 2), (2, 4), (3, 6)]
    assert [lines[0][key] for key in ("eval_mine", "eval_text", "list")] == [0.5, "a", [1, None]]
    assert "object" not in lines[0] and capsys.readouterr().err.count("'object' is not logged") == 1


def test_a_step_is_logged_and_saved_though_a_hook_fails_in_it():
    class Failing(Hook):
        def begin(self, estimator):
            self.estimator = estimator

        def after_step(self, metrics):
            raise ZeroDivisionError

    estimator, hook = Estimator(small(steps_per_checkpoint=1, model_path="run")), Failing()
    with pytest.raises(ZeroDivisionError):
        estimator.train(random_input_fn, hooks=[hook])
    assert hook.estimator is estimator and len(metrics_of("run")) == 1
    assert Path("run/checkpoint-00000001/checkpoint.json").exists()


@pytest.mark.parametrize("opens_data_first", [False, True])
def test_new_data_names_the_tokenizer_of_a_model_without_one_in_any_order(capsys, opens_data_first):
    trained(tokenizer=None, train_steps=1, model_path="run")
    Path("text.txt").write_text("To be or not to be. " * 20)
    assert command(capsys, "tokenize", "text.txt", "--output-dir", "data", "--tokenizer", "bytes")[0] == 0
    inputs = Inputs.stored("run", None, {"datasets": "data"})
    assert not opens_data_first or inputs.data.corpus.named_tokenizer
    assert inputs.source.tokenizer is None and inputs.data.tokenizer.encode("Hi") == [72, 105]


def test_overfit_batch_repeats_the_first_batch():
    losses = metrics_of(trained(overfit_batch=True, lr=0), "loss")
    assert len(set(losses)) == 1 and len(set(metrics_of(trained(lr=0), "loss"))) == 3


def test_dropout_differs_from_step_to_step_and_with_the_seed():
    first, second = (
        metrics_of(trained(**DROPOUT, overfit_batch=True, lr=0, seed=seed), "loss") for seed in (0, 1)
    )
    assert len({*first, *second}) == 6


def test_dropout_keeps_the_mean_and_its_masks_are_independent():
    rows, columns = tf.range(500)[:, None], tf.range(400)
    first, second = (random.keep_scale(0.25, tf.constant(key), rows, columns).numpy() for key in (1, 2))
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.005) and first.mean() == pytest.approx(
        1, abs=0.005
    )
    for a, b in (first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1]):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.01


def test_an_input_fn_that_ends_early_saves_and_says_so(capsys):
    estimator = Estimator(small(train_steps=9)).train(lambda params: random_input_fn(params).take(9))
    assert "ended at step 2" in capsys.readouterr().err
    assert Path(estimator.config.model_path, "checkpoint-00000002/checkpoint.json").exists()


def test_a_finished_run_says_so_and_changes_nothing(one_device, capsys):
    config = one_device.copy("run")
    Estimator(config).train(random_input_fn)
    assert "at step 3 already" in capsys.readouterr().err and len(metrics_of(config.model_path)) == 3


def test_float16_retries_an_overflow_instead_of_skipping_the_batch(one_device, monkeypatch):
    expected = one_device.run()
    monkeypatch.setattr("gpt_mesh.training.state.Progress", lambda: Progress(loss_scale=2.0**24))
    run = trained(precision="float16")
    assert run.run.state.progress.loss_scale < 2.0**22
    np.testing.assert_allclose(metrics_of(run, "grad_norm"), metrics_of(expected, "grad_norm"), rtol=0.01)


def test_log_grads_adds_norms_that_make_up_the_whole():
    line = metrics_of(trained(log_grads=True))[0]
    norms = [value for key, value in line.items() if key.startswith("grad_norm/")]
    assert len(norms) == 20 and np.linalg.norm(norms) == pytest.approx(line["grad_norm"], rel=1e-5)


def test_logits_of_a_prefix_do_not_depend_on_what_follows():
    estimator, ids = Estimator(small()), random_ids(3, 16)
    assert estimator.logits(ids).shape == (3, 16, 257)
    np.testing.assert_allclose(estimator.logits(ids[:, :5]), estimator.logits(ids)[:, :5], atol=1e-6)


@pytest.mark.parametrize("ids", [[[1, 257]], [[-1]], [1, 2], [[1], [1, 2]], [[0.5]], [[0] * 17]])
def test_logits_of_bad_ids_are_an_error(ids):
    with pytest.raises(InputError, match="ids"):
        Estimator(small()).logits(ids)


@pytest.mark.parametrize(
    "placement",
    [
        {},
        {**TWO_BY_TWO, "layout": "layers:x,embd:y"},
        {**TWO_BY_TWO, "layout": "batch:x,sequence:y", "scan_layers": True},
    ],
)
def test_hidden_states_are_those_of_plain_pytorch(placement):
    estimator = perturbed(
        Estimator(
            small(n_layer=4, attention_types=["global", "local"], local_attention_radius=3, **placement)
        )
    )
    reference, ids, expected = Reference(estimator.config, estimator.weights()), random_ids(3, 11), []
    block = reference.block
    reference.block = lambda *given: expected.append(block(*given)) or expected[-1]
    reference.logits(ids)
    actual = estimator.hidden_states(ids)
    assert actual.shape == (4, 3, 11, 32)
    assert relative_error(actual, np.stack([x.detach() for x in expected])) < 1e-5


def test_weights_are_those_that_are_stored_though_the_devices_hold_them_rounded(one_device, monkeypatch):
    monkeypatch.setattr("gpt_mesh.placement.served.LEAST_ELEMENTS", 0)
    folder = one_device.run().config.model_path
    estimator = Estimator.load(folder, precision="bfloat16")
    stored, weights = tf.train.load_checkpoint(f"{folder}/checkpoint-00000003/tensors"), estimator.weights()
    assert estimator.model.placed.is_rounded and len(weights) == 20
    np.testing.assert_equal(weights, {name: stored.get_tensor(name) for name in weights})


def test_the_tokenizer_gives_the_ids_of_transformers_and_of_a_prompt():
    save_tokenizer("byte-fallback", "pieces")
    estimator, text = Estimator(small(tokenizer="pieces", n_vocab=None)), "the cat sat"
    ids = estimator.tokenizer.encode(text)
    assert ids == transformers.AutoTokenizer.from_pretrained("pieces")(text).input_ids and ids[0] == 1
    assert estimator.tokenizer.decode(np.array(ids)) == text and estimator.tokenizer.decode([]) == ""
    assert estimator.tokenizer.encode_pair("the cat", " sat") == (ids[:3], ids[3:])


def test_a_run_holds_a_second_model_on_its_mesh(one_device):
    other, ids = one_device.run({"n_layer": 2}), random_ids(2, 16)
    run = trained(**TWO_BY_TWO)
    second = load(Estimator.load(other.config.model_path, device_count=4).inputs, run.model.placed.mesh)
    assert second.placed.mesh is run.model.placed.mesh
    run.train(random_input_fn, max_steps=4)
    assert relative_error(second.scorer.logits(ids), other.logits(ids)) < 1e-5


def test_the_order_of_a_runs_hooks_changes_nothing(monkeypatch):
    def outcome(folder):
        keys = {
            "train_steps": 5,
            "steps_per_eval": 1,
            "steps_per_checkpoint": 2,
            "keep_checkpoints": 1,
            "peak_tflops": 1,
        }
        run = Estimator(text_config(folder, **keys)).train()
        timed = ("tokens_per_second", "data_wait_seconds", "mfu")
        lines = [{key: key in timed or x for key, x in line.items()} for line in metrics_of(run)]
        return (
            lines,
            Estimator.load(folder).inputs.progress,
            sorted(x.name for x in Path(folder).glob("checkpoint-*")),
        )

    expected = outcome("usual")
    monkeypatch.setattr(
        "gpt_mesh.training.run.Loop", lambda *given: Loop(*given[:3], given[3][::-1], *given[4:])
    )
    assert outcome("reversed") == expected
