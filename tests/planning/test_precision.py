"""`precision=auto` costs a stored model at most 1% of its loss. Expected values are transformers', in float32."""

import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import transformers
from hosts import finish, private_network
from support import metrics_of, random_ids, relative_error

from gpt_mesh import Config, Estimator
from gpt_mesh.mesh.shim import tf
from gpt_mesh.training.run import Run

IDS = random_ids(4, 17)
RUN = {"precision": "auto", "tokenizer": "bytes", "train_batch_size": 4, "n_ctx": 16, "warmup_steps": 0}


@pytest.fixture(autouse=True)
def fastest(monkeypatch):
    """Sets the type that the hardware is said to be fastest in."""

    def set_to(precision):
        monkeypatch.setattr("gpt_mesh.planning.machine.fastest_precision", lambda kind: precision)

    set_to("bfloat16")
    return set_to


def save_model(fault=None):
    """A fault changes no prediction in float32. Pythia has the first two."""
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    config = transformers.GPTNeoXConfig(
        **shape, vocab_size=257, max_position_embeddings=16, initializer_range=0.3
    )
    model = transformers.GPTNeoXForCausalLM(config).eval().requires_grad_(False)
    norm, head, layer = (
        model.gpt_neox.final_layer_norm,
        model.get_output_embeddings(),
        model.gpt_neox.layers[1],
    )
    if fault == "logits":  # All are higher by 1,024.
        norm.weight[0], norm.bias[0], head.weight[:, 0] = 0, 32, 32
    elif fault == "scores":  # All queries and keys share a large feature.
        projection = layer.attention.query_key_value
        projection.weight[[15, 31]], projection.bias[[15, 31]] = 0, 600
    elif (
        fault == "weights"
    ):  # The norm's output sums to zero, so this cancels, if the weights are not rounded.
        head.weight += 200
    model.save_pretrained("model")
    return model


def loss_of(model, ids=IDS):
    ids = torch.tensor(ids).long()
    return model(ids, labels=ids).loss.item()


def input_fn(_):
    return tf.data.Dataset.from_tensor_slices(np.tile(IDS, (4, 1)))


def test_a_model_that_bfloat16_harms_is_scored_and_sampled_in_float32_unless_told_otherwise(capsys):
    model = save_model("logits")
    estimator = Estimator.load("model", **RUN)
    assert estimator.evaluate(input_fn)["loss"] == pytest.approx(loss_of(model), rel=1e-4)
    assert (
        relative_error(estimator.logits(IDS[:, :16]), model(torch.tensor(IDS[:, :16])).logits.numpy()) < 1e-6
    )
    expected = model.generate(torch.tensor([[7, 8]]), max_new_tokens=6, do_sample=False, eos_token_id=256)
    assert estimator.predict([7, 8], temperature=0, max_new_tokens=6)[0]["ids"] == expected[0, 2:].tolist()
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "precision" in line]
    assert "float32, since bfloat16 would add about" in line and "precision=bfloat16" in line

    typed = Estimator.load("model", **RUN | {"precision": "bfloat16"})
    assert typed.evaluate(input_fn)["loss"] != pytest.approx(loss_of(model), rel=0.01)


@pytest.mark.parametrize(
    ("fault", "fast", "chosen"),
    [
        (None, "bfloat16", "bfloat16"),
        ("scores", "float16", "float32"),
        pytest.param("scores", "bfloat16", "float32", marks=pytest.mark.long),
        pytest.param("weights", "bfloat16", "float32", marks=pytest.mark.long),
        pytest.param(None, "float16", "float16", marks=pytest.mark.long),
    ],
)
def test_only_a_model_that_needs_float32_gets_it(fastest, capsys, fault, fast, chosen):
    fastest(fast)
    expected, estimator = loss_of(save_model(fault)), Estimator.load("model", **RUN)
    assert estimator.evaluate(input_fn)["loss"] == pytest.approx(expected, rel=0.01)
    assert estimator.model.placed.dtype.name == chosen
    assert ("precision=auto is float32" in capsys.readouterr().err) == (chosen == "float32")


def training_precision(estimator):
    return Run(estimator.inputs)._plan.precision


def test_a_model_is_measured_once_and_again_when_its_weights_change(monkeypatch):
    def chosen():
        return Estimator(Config({**RUN, "init_from": "model"})).model.placed.dtype.name

    save_model()
    assert chosen() == "bfloat16"
    with monkeypatch.context() as patch:
        patch.setattr("gpt_mesh.evaluation.rounding._measured", lambda *_: pytest.fail("measured again"))
        assert chosen() == "bfloat16"
    save_model("logits")
    assert chosen() == "float32"


def test_a_tuning_run_takes_float32_and_keeps_it(monkeypatch, capsys):
    model = save_model("logits")
    config = Config({**RUN, "init_from": "model", "model_path": "run", "lora_rank": 2})
    Estimator(config).train(input_fn, max_steps=1)
    assert metrics_of("run", "loss")[0] == pytest.approx(loss_of(model), rel=1e-4)
    assert "), float32\n" in capsys.readouterr().err
    monkeypatch.setattr(
        "gpt_mesh.planning.precision.rounding_cost", lambda *_: 0.0
    )  # As if tuning had cured it.
    Estimator(config).train(input_fn, max_steps=2)
    err = capsys.readouterr().err
    assert "), float32\n" in err and "Changed since" not in err
    assert training_precision(Estimator.load("run")) == "float32"


def test_a_run_that_began_in_bfloat16_goes_on_in_it_but_is_measured_to_be_scored(monkeypatch):
    model = save_model("logits")
    config = Config({**RUN, "init_from": "model", "model_path": "run", "lr": 0})
    with monkeypatch.context() as patch:
        patch.setattr("gpt_mesh.planning.precision.rounding_cost", lambda *_: 0.0)
        Estimator(config).train(input_fn, max_steps=1)
    assert training_precision(Estimator(config)) == "bfloat16"
    assert Estimator.load("run").evaluate(input_fn)["loss"] == pytest.approx(loss_of(model), rel=1e-4)


@pytest.mark.long
def test_all_processes_take_the_choice_of_the_first():
    """The second would find nothing wrong with the model."""
    program = """
import sys
from gpt_mesh.cli.main import main
from gpt_mesh.planning import machine, precision
machine.fastest_precision = lambda kind: "bfloat16"
if sys.argv.pop(1) == "1":
    precision.rounding_cost = lambda *_: 0.0
main()
"""
    save_model("logits")
    run = RUN | {"init_from": "model", "datasets": "python-docs", "train_steps": 2, "eval_steps": 0}
    Path("hosts.json").write_text(json.dumps(run | {"model_path": "hosts"}))
    cluster = {"worker": ["127.0.0.1:7001", "127.0.0.1:7002"]}
    with private_network() as network:
        hosts = [
            network.start(
                [sys.executable, "-c", program, index, "train", "hosts.json"],
                TF_CONFIG=json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}),
            )
            for index in range(2)
        ]
        (_, first), (_, second) = finish(hosts)
    assert "precision=auto is float32" in first and not second
    alone = Estimator(Config(run | {"precision": "float32"})).train()
    assert metrics_of("hosts", "loss") == pytest.approx(metrics_of(alone, "loss"), rel=1e-4)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "chosen"),
    [("EleutherAI/pythia-70m", "float32"), ("HuggingFaceTB/SmolLM2-135M", "bfloat16"), ("gpt2", "bfloat16")],
)
def test_published_models_lose_at_most_a_hundredth(name, chosen):
    ids = np.array([transformers.AutoTokenizer.from_pretrained(name)(topics["assignment"]).input_ids[:513]])
    with torch.no_grad():
        expected = loss_of(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), ids)
    estimator = Estimator.load(f"hf:{name}", precision="auto", n_ctx=512)
    loss = estimator.evaluate(lambda _: tf.data.Dataset.from_tensor_slices(ids))["loss"]
    assert loss == pytest.approx(expected, rel=0.01) and estimator.model.placed.dtype.name == chosen
