"""A peft export gives the run's logits on the base that it names, or is refused."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from checkpoint.test_hugging_face import logits_of, saved
from checkpoint.test_init_from import extended
from support import TWO_BY_TWO, metrics_of, random_ids, random_input_fn, small, weights_of

from gpt_mesh import Config, Estimator, InputError, hub
from gpt_mesh.export import output
from gpt_mesh.mesh.shim import tf

IDS = random_ids(4, 16)
LORA = {"lora_rank": 2, "init_from": "theirs"}
ONE_LAYER = {"num_hidden_layers": 1}
NEW = [257, 258]


def with_new_tokens(rows=4):
    ids = random_ids(rows, 17)
    ids[:, 3::5], ids[:, 4::5] = NEW
    return ids


def adapted(**keys):
    """A model whose adapters, and nothing else, have moved."""
    estimator, rng = Estimator(typed(**keys)), np.random.default_rng(0)
    for name, variable in estimator.model.placed.weights.items():
        if "lora" in name:
            value = rng.normal(0, 0.1, variable.sharding.shape)
            variable.load(value.__getitem__)
    return estimator


def typed(**keys):
    """As on a command line."""
    path = Path("small.json")
    path.write_text(
        json.dumps({x: y for x, y in small().given.items() if x not in ("n_vocab", "architecture")})
    )
    return Config.load(path, **LORA | keys)


def base_in(folder):
    return json.loads(Path(folder, "adapter_config.json").read_text())["base_model_name_or_path"]


def assert_peft_gives(folder, logits, ids=IDS):
    np.testing.assert_allclose(
        logits_of(peft.AutoPeftModelForCausalLM.from_pretrained(folder), ids), logits, atol=1e-4
    )


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(output.FORMATS, 2)))
def test_an_export_never_joins_or_replaces_one_of_another_format(first, second):
    names = {"hf": ["config.json", "model.safetensors"], "saved_model": ["saved_model.pb"]}
    names |= {"peft": ["adapter_config.json", "adapter_model.safetensors"], "gguf": ["model.gguf"]}
    Path("out").mkdir()
    for name in names[first]:
        Path("out", name).write_text("old")
    with pytest.raises(InputError, match=f"out: holds .*{names[first][-1]}.*another folder"):
        Estimator(small(lora_rank=2)).export("out", second, overwrite=True)
    assert {path.name: path.read_text() for path in Path("out").iterdir()} == dict.fromkeys(
        names[first], "old"
    )


@pytest.mark.parametrize(
    "name", ["pytorch_model.bin", "adapter_model.bin", "checkpoint.json", "dataset.json"]
)
def test_an_export_stays_out_of_a_checkpoint_a_dataset_and_another_tools_model(name):
    Path("out").mkdir()
    Path("out", name).touch()
    with pytest.raises(InputError, match=f"out: holds {name}"):
        Estimator(small()).export("out", overwrite=True)


@pytest.mark.parametrize(
    ("family", "keys", "named"),
    [
        ("llama", {"rotary_scaling": {"rope_type": "linear", "factor": 4}}, "rotary_scaling"),
        ("llama3", {"rotary_scaling": None}, "rotary_scaling"),
        ("llama", {"rotary_base": 7}, "rotary_base"),
        ("gemma3", {"local_rotary_base": 7}, "local_rotary_base"),
        ("llama", {"n_vocab": 300}, "n_vocab"),
    ],
)
def test_a_setting_that_the_base_lacks_is_refused_by_name(family, keys, named):
    saved(family)
    with pytest.raises(InputError, match=f"format: peft .*{named}.*--format hf"):
        adapted(**keys).export("out", "peft")
    assert not Path("out").exists()


def test_a_longer_context_needs_nothing_of_the_base():
    saved("llama", config=ONE_LAYER)
    estimator, ids = adapted(n_ctx=32), random_ids(2, 32)
    estimator.export("out", "peft")
    assert_peft_gives("out", estimator.logits(ids), ids)


def test_the_base_is_the_model_that_has_the_frozen_weights(capsys):
    saved("llama", config=ONE_LAYER)
    Estimator(typed(model_path="first", train_steps=1)).train(random_input_fn)
    run = Estimator(typed(model_path="second", init_from="first", train_steps=1)).train(random_input_fn)
    logits = run.logits(IDS)

    # With another rank, the first adapters are merged, so only that run is the base.
    other = adapted(init_from="first", lora_rank=3)
    other.export("other", "peft")
    assert base_in("other") is None and "belong to " + str(Path("first").resolve()) in capsys.readouterr().err
    Estimator.load("first").export("merged")
    model = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained("merged"), "other"
    )
    np.testing.assert_allclose(logits_of(model, IDS), other.logits(IDS), atol=1e-4)

    shutil.rmtree("first")
    for folder, estimator in ("live", run), ("stored", Estimator.load("second")):
        estimator.export(folder, "peft")
        assert base_in(folder) == str(Path("theirs").resolve())
        assert_peft_gives(folder, logits)

    Path("theirs").rename("moved")
    with pytest.raises(InputError, match=r"no such model.*init_from=MODEL"):
        Estimator.load("second").export("out", "peft")
    Path("merged").rename("theirs")
    with pytest.raises(InputError, match="theirs has other weights"):
        Estimator.load("second").export("out", "peft")
    Estimator.load("second", init_from="moved").export("out", "peft")
    assert_peft_gives("out", logits)


def test_a_base_that_was_a_local_path_is_not_asked_of_the_hub(monkeypatch):
    monkeypatch.setattr(
        hub, "download", lambda *arguments: pytest.fail(f"The hub was asked for {arguments}.")
    )
    for folder in "adapter", "models":
        Path(folder).mkdir()
    Path("adapter/adapter_model.safetensors").touch()
    Path("adapter/adapter_config.json").write_text(
        '{"peft_type": "LORA", "base_model_name_or_path": "models/gone"}'
    )
    with pytest.raises(InputError, match="base_model_name_or_path is"):
        Estimator.load("adapter")


@pytest.mark.parametrize("tied", [True, pytest.param(False, marks=pytest.mark.long)])
def test_new_tokens_train_as_in_peft_on_a_mesh_and_through_a_resume(tied):
    saved("llama", config=ONE_LAYER | {"tie_word_embeddings": tied})
    ids = with_new_tokens()
    keys = {"tokenizer": extended("more", "<a>", "<b>"), "weight_decay": 0, "gradient_clipping": None}
    config = typed(**keys, model_path="run", opt_name="adamw", beta2=0.95, epsilon=1e-8, train_steps=4)
    start = Estimator(config)
    before = weights_of(start)
    start.export("start", "peft")
    model = peft.AutoPeftModelForCausalLM.from_pretrained("start", is_trainable=True).eval()
    optimizer = torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], 0.01, (0.9, 0.95), weight_decay=0
    )
    expected, batch = [], torch.tensor(ids).long()
    for _ in range(4):
        loss = torch.nn.functional.cross_entropy(model(batch[:, :-1]).logits.transpose(1, 2), batch[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())

    def input_fn(_):
        return tf.data.Dataset.from_tensor_slices(ids).repeat()

    Estimator(config.replace(**TWO_BY_TWO, shard_state="all")).train(input_fn, max_steps=2)
    run = Estimator(config).train(input_fn)
    np.testing.assert_allclose(metrics_of(run, "loss"), expected, atol=1e-4)
    assert run.config.lora_token_ids == tuple(NEW)
    assert all("lora" in name for name, x in weights_of(run).items() if not np.array_equal(x, before[name]))

    logits = logits_of(model, ids[:, :-1])
    assert np.abs(logits[..., 257] - logits[..., 258]).max() > 0.1
    for format in "peft", "hf":
        Estimator.load("run").export(format, format)
        np.testing.assert_allclose(Estimator.load(format).logits(ids[:, :-1]), logits, atol=1e-3)
    ours = run.logits(ids[:, :-1])
    assert_peft_gives("peft", ours, ids[:, :-1])
    merged = transformers.AutoModelForCausalLM.from_pretrained("hf")
    np.testing.assert_allclose(logits_of(merged, ids[:, :-1]), ours, atol=1e-4)

    # peft's own file is read too.
    model.save_pretrained("saved", save_embedding_layers=False)
    np.testing.assert_allclose(Estimator.load("saved").logits(ids[:, :-1]), logits, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "rows"),
    [("gpt_neox", 257), ("gpt2", 260), pytest.param("gemma2", 258, marks=pytest.mark.long)],
)
def test_the_rows_of_new_tokens_reach_peft_in_each_family_and_come_back(family, rows):
    saved(family, config={"vocab_size": rows})
    estimator, ids = adapted(tokenizer=extended("more", "<a>", "<b>")), with_new_tokens()[:, 1:]
    logits = estimator.logits(ids)
    estimator.export("out", "peft")
    assert_peft_gives("out", logits, ids)
    np.testing.assert_allclose(Estimator.load("out").logits(ids), logits, atol=1e-4)
    Estimator.load("out").export("again", "peft")
    assert_peft_gives("again", logits, ids)


def test_a_token_that_the_model_lacks_is_an_error():
    with pytest.raises(InputError, match="lora_token_ids: 257 is not a token"):
        weights_of(Estimator(small(lora_rank=2, lora_token_ids=[3, 257])))
