"""A user's own objectives, branches and rows, against plain PyTorch."""

from pathlib import Path

import numpy as np
import pytest
import torch
from reference import Reference
from support import (
    TWO_BY_TWO,
    XLA,
    assert_same_bits,
    assert_same_run,
    command,
    files_in,
    gradients_of,
    metrics_of,
    perturbed,
    random_ids,
    random_input_fn,
    register_plugins,
    relative_error,
    small,
    text_config,
    text_config_file,
    trained,
)

from gpt_mesh import Config, Estimator, InputError, plugins, register_branch, register_objective
from gpt_mesh.mesh.shim import tf

OWN = {"objective": "focal", "branches": "attention,squared", "n_layer": 2}
STAGED = {**TWO_BY_TWO, "layout": "layers:x,sequence:y", "tokens_per_mb_per_replica": 32}
IDS = random_ids(4, 17)
WEIGHTS = np.float32(np.random.default_rng(0).uniform(size=(4, 16)) * (np.arange(16) < [[16], [9], [0], [3]]))
FILES = files_in("docs/walkthrough-extend.md")


class WithBranch(Reference):
    """`squared` stands where the MLP would."""

    def norm(self, x, name, kind=None):
        return super().norm(x, name.replace("mlp", "squared"), kind)

    def mlp(self, x, name):
        name = name.replace("mlp", "squared")
        return self.dense(
            self.weights[f"{name}/gain"] * self.dense(x, f"{name}/in").relu() ** 2, f"{name}/out"
        )


def logprobs_of(reference):
    logits = reference.logits(IDS[:, :-1])
    return logits.log_softmax(-1).gather(2, torch.tensor(IDS[:, 1:, None]).long())[..., 0], logits


def rows(**columns):
    return lambda _: tf.data.Dataset.from_tensor_slices({"ids": IDS, "weights": WEIGHTS, **columns})


def assert_same_step(estimator, reference, loss, total=None, **columns):
    (loss if total is None else total).backward()
    actual, gradients = gradients_of(estimator, IDS, WEIGHTS, **columns)
    assert actual == pytest.approx(loss.item(), rel=1e-5)
    assert relative_error(gradients, reference.gradients()) < 1e-5
    result = estimator.evaluate(rows(**columns))
    assert (result["loss"], result["tokens"]) == (pytest.approx(loss.item(), rel=1e-5), 28)
    return result


@pytest.mark.parametrize("placement", [{}, TWO_BY_TWO, STAGED], ids=["one", "2x2", "stages"])
def test_the_docs_objective_and_branch_equal_plain_pytorch(placement):
    assert len(FILES) == 2 and all(len(code.splitlines()) < 25 for code in FILES.values())
    register_plugins()
    estimator = perturbed(Estimator(small(**OWN, **placement)))
    reference, weights = WithBranch(estimator.config, estimator.weights()), torch.tensor(WEIGHTS)
    logprobs, _ = logprobs_of(reference)
    loss = (-((1 - logprobs.exp()) ** 2) * logprobs * weights).sum() / weights.sum()
    result = assert_same_step(estimator, reference, loss)
    assert result["confidence"] == pytest.approx(
        ((logprobs.exp() * weights).sum() / weights.sum()).item(), rel=1e-5
    )
    assert result["perplexity"] is None and "focal" in result["protocol"]


@pytest.mark.parametrize("placement", [{**TWO_BY_TWO, **XLA}, STAGED], ids=["2x2", "stages"])
def test_they_train_and_sample_on_a_mesh_as_on_one_device(one_device, placement):
    register_plugins()
    expected, run = one_device.run(OWN), trained(**OWN, **placement)
    assert_same_run(run, expected, 1e-5)
    np.testing.assert_allclose(metrics_of(run, "confidence"), metrics_of(expected, "confidence"), rtol=1e-5)
    assert run.predict("To be", max_new_tokens=4) == expected.predict("To be", max_new_tokens=4)


def test_a_loss_of_whole_rows_with_signed_columns_and_a_z_loss_equals_plain_pytorch():
    @register_objective("mine", token_columns=["old"], row_columns=["reward"], normalizer="rows")
    def mine(logprobs, batch):
        # This divides by 0 in a row of padding.
        change = tf.reduce_sum((logprobs - batch["old"]) * batch["weights"], 1) / tf.reduce_sum(
            batch["weights"], 1
        )
        return -batch["reward"] * tf.sigmoid(change)

    columns = {"old": np.float32(-5 - WEIGHTS[::-1]), "reward": np.float32([1, -2, 3, 0.5])}
    placement = {**TWO_BY_TWO, "layout": "batch:x,sequence:y", "tokens_per_mb_per_replica": 16}
    estimator = perturbed(Estimator(small(objective="mine", z_loss=0.01, **placement)))
    reference, real = Reference(estimator.config, estimator.weights()), [0, 1, 3]
    (logprobs, logits), old, reward = logprobs_of(reference), *map(torch.tensor, columns.values())
    shares = torch.tensor(WEIGHTS[real] / WEIGHTS[real].sum(1, keepdims=True))
    loss = (-reward[real] * ((logprobs - old)[real] * shares).sum(1).sigmoid()).mean()
    z_loss = 0.01 * (logits[real].logsumexp(-1) ** 2 * shares).sum(1).mean()
    assert_same_step(estimator, reference, loss, loss + z_loss, **columns)
    with pytest.raises(InputError, match='datasets: cannot give the objective its column "old"'):
        Estimator(text_config("run", objective="mine")).train()


def test_weights_that_sum_to_less_than_one_give_the_weighted_mean():
    estimator = perturbed(Estimator(small(lr=0, train_steps=1)))
    expected = Reference(estimator.config, Estimator(estimator.config).weights()).backward(IDS, WEIGHTS)
    estimator.train(rows(weights=WEIGHTS / 1000))
    assert metrics_of(estimator, "loss") == pytest.approx([expected], rel=1e-5)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"weights": -WEIGHTS}, "weights start at 0"),
        ({"weights": WEIGHTS * np.nan}, "holds NaN"),
        ({"weights": IDS}, r"as weights.*weights \[16\]"),
        ({"mask": WEIGHTS}, 'does not declare: "mask"'),
    ],
)
def test_a_wrong_column_is_named(columns, message):
    with pytest.raises(InputError, match=message):
        Estimator(small()).evaluate(rows(**columns))


def test_a_checkpoint_says_which_plug_in_it_needs_and_never_runs_it(capsys):
    for name, code in FILES.items():
        Path(name).write_text(f"{code}\nopen('ran', 'w').close()\n")
    both = ["--plugin", "focal.py", "--plugin", "squared.py"]
    keys = OWN | {"n_layer": 1, "steps_per_eval": 1, "tokens_per_mb_per_replica": 32, "res_dropout": 0.1}
    assert command(capsys, "train", text_config_file("run", **keys, train_steps=2), *both)[0] == 0
    assert 0 < metrics_of("run")[-1]["eval_confidence"] < 1

    def afresh(*arguments):
        plugins._registered.clear()
        return command(capsys, *arguments)

    Path("ran").unlink()
    for arguments in ["sample", "run"], ["export", "run", "--output-dir", "out"], ["train", "run.json"]:
        status, _, err = afresh(*arguments)
        assert status == 2 and "\"squared\" came from the plug-in 'squared.py'" in err
    assert "from focal.py" in afresh("inspect", "run")[1] and not Path("ran").exists()
    assert "'focal.py'" in afresh("eval", "run", *both[2:])[2]
    assert afresh("sample", "run", "--max-new-tokens", 1, *both[2:])[0] == 0
    assert "lacks branches" in afresh("export", "run", "--output-dir", "out", *both[2:])[2]
    assert afresh("train", "run.json", "train_steps=4", "lr_decay=none", *both)[0] == 0
    assert_same_bits(Estimator.load("run"), Estimator(text_config("whole", **keys, train_steps=4)).train())


def test_a_run_adds_a_branch_to_a_stored_model_and_starts_as_that_model(one_device):
    @register_branch("side")
    def side(layer, x):
        narrow = layer.dense("again", layer.dense("down", layer.dense("same", x, "n_embd"), 3, bias=True), 3)
        return layer.dense("up", layer.apply(tf.tanh, narrow), "n_embd", std=0)

    base, mesh = one_device.run(), {**TWO_BY_TWO, "layout": "batch:x,embd:y"}
    keys = {
        "init_from": base.config.model_path,
        "branches": "attention,mlp,side",
        "train_steps": 2,
        "warmup_steps": 0,
    }
    runs = [
        Estimator(Config(keys | {"model_path": f"run{len(x)}", "train_batch_size": 4} | x))
        for x in ({}, mesh)
    ]
    np.testing.assert_allclose(runs[0].logits(IDS[:, 1:]), base.logits(IDS[:, 1:]), atol=1e-6)
    assert_same_run(*(run.train(random_input_fn) for run in runs))
    assert runs[0].weights()["layer_0/side/up/weight"].any()
    runs[0].export("saved", "saved_model")
    saved = tf.saved_model.load("saved")
    assert relative_error(saved.logits(IDS[:, 1:]).numpy(), runs[0].logits(IDS[:, 1:])) < 1e-5
    with pytest.raises(InputError, match="a new branch would never train"):
        Estimator(Config(keys | {"lora_rank": 2}))


OBJECTIVE = "@gpt_mesh.register_objective('mine')\ndef mine(logprobs, batch):\n    return {}"
BRANCH = "@gpt_mesh.register_branch('mine')\ndef mine(layer, x):\n    return {}"


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("x = (", "mine.py: SyntaxError"),
        ("x = 1", "mine.py: registers nothing"),
        ("gpt_mesh.register_objective('masked')", 'mine.py, line 2: objective: "masked" is built in'),
        ("gpt_mesh.register_objective('mine', metrics=['lr'])", 'uses the name "lr" itself'),
        (OBJECTIVE.replace("'mine'", "'mines'").format(0), 'nothing is named "mine". Did you mean "mines"'),
        (OBJECTIVE.format("batch['reward']"), "mine.py, line 4: KeyError: 'reward'"),
        (OBJECTIVE.format("tf.reduce_mean(logprobs)"), "Return [rows, n_ctx] or [rows]"),
        (OBJECTIVE.format("{'loss': logprobs, 'more': logprobs}"), "Make `metrics` name"),
        (OBJECTIVE.format("logprobs - tf.reduce_mean(logprobs)"), "depends on other rows"),
        (OBJECTIVE.format("logprobs * tf.random.uniform(logprobs.shape)"), "or on chance"),
        (OBJECTIVE.format("batch['weights']"), "without a gradient"),
        (
            BRANCH.format("layer.apply(tf.nn.softmax, x)"),
            "line 4: apply: its function must treat each element alone",
        ),
        (BRANCH.format("layer.dense('a', x, 5)"), "as wide as its input"),
        (BRANCH.format("layer.dense('a', layer.dense('a', x, 5), 'n_embd')"), "a word of its own"),
        (BRANCH.format("layer.dense('a', x, 'embd')"), 'size: must be "n_embd"'),
    ],
)
def test_a_mistake_in_a_plug_in_is_named_before_a_run_starts(capsys, code, message):
    Path("mine.py").write_text(f"import gpt_mesh, tensorflow as tf\n{code}\n")
    key = "branches=attention,mine" if "branch" in code else "objective=mine"
    status, _, err = command(capsys, "train", text_config_file("run"), key, "--plugin", "mine.py")
    assert status == 2 and message in err and not Path("run").exists(), err
