"""What the keys beside a stored model mean: each one that is typed is honoured, or is an error."""

import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from checkpoint.test_hugging_face import IDS, logits_of, saved
from support import TWO_BY_TWO, command, metrics_of, random_ids, random_input_fn, weights_of

from gpt_mesh import Config, Estimator, InputError
from gpt_mesh.checkpoint.vocabulary import Grown
from gpt_mesh.inputs import Inputs
from gpt_mesh.tokenizer import load_tokenizer

YARN = {"rope_type": "yarn", "factor": 2.0}


def typed(**overrides):
    """As `gpt-mesh train tiny init_from=theirs key=value`."""
    run = {"init_from": "theirs", "model_path": "run", "train_batch_size": 4, "precision": "float32"}
    return Config.load("tiny", **run | {"steps_per_sample": 0, "eval_steps": 0} | overrides)


def extended(folder="more", *tokens):
    Path(folder).mkdir()
    load_tokenizer("bytes").save(folder)
    backend = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    backend.add_tokens(list(tokens or ["<tool>"]))
    backend.save(f"{folder}/tokenizer.json")
    return folder


def test_a_rotary_model_trains_resumes_and_exports_with_a_longer_context_as_typed(capsys):
    saved("llama")
    rope = YARN | {"rope_theta": 1e5, "original_max_position_embeddings": 16}
    model = transformers.AutoModelForCausalLM.from_pretrained("theirs", rope_parameters=rope)
    ids = torch.tensor(random_ids(512, 33)[:4]).long()
    expected = torch.nn.functional.cross_entropy(model(ids[:, :-1]).logits.transpose(1, 2), ids[:, 1:])
    config = typed(n_ctx=32, rotary_base=100000, rotary_scaling=YARN)
    run = Estimator(config).train(random_input_fn, max_steps=1)
    assert metrics_of(run, "loss")[0] == pytest.approx(expected.item(), abs=1e-5)

    resumed = Inputs.of(config)
    assert (resumed.progress.step, resumed.config.model.structure()) == (1, run.config.model.structure())
    capsys.readouterr()
    assert Inputs.of(typed().replace(n_ctx=32, rotary_scaling=YARN)).resumes and not capsys.readouterr().err
    with pytest.raises(InputError, match="holds another model: its rotary_base is 100000"):
        Inputs.of(typed(n_ctx=32, rotary_base=5))
    run.export("out")
    exported = transformers.AutoConfig.from_pretrained("out")
    assert exported.max_position_embeddings == 32
    assert exported.rope_parameters.items() >= rope.items()


def test_a_stored_rotary_model_opens_with_a_longer_context():
    model, ids = saved("llama3"), random_ids(2, 32)
    np.testing.assert_allclose(
        Estimator.load("theirs", n_ctx=32).logits(ids), logits_of(model, ids), atol=1e-4
    )
    for overrides, expected in [
        ({"rotary_scaling.factor": 16}, ("llama3", 16, 8)),
        ({"rotary_scaling": YARN, "n_ctx": 64}, ("yarn", 2, 8)),
    ]:
        scaling = Estimator.load("theirs", **overrides).config.rotary_scaling
        assert (scaling.rope_type, scaling.factor, scaling.original_max_position_embeddings) == expected


@pytest.mark.parametrize(
    ("family", "override"),
    [
        ("gpt2", "n_ctx=32"),
        ("gpt2", "n_positions=64"),
        ("gpt2", "rotary_base=100000"),
        ("gpt2", f"rotary_scaling={json.dumps(YARN)}"),
        ("llama", "n_layer=7"),
        ("llama", "n_vocab=100"),
        ("llama", "architecture=gpt2"),
        ("llama", "rotary_emb=false"),
    ],
)
def test_a_typed_key_that_the_weights_rule_out_is_an_error(family, override, capsys):
    saved(family)
    for line in ["train", "tiny", "init_from=theirs", override], ["eval", "theirs", override]:
        status, _, error = command(capsys, *line)
        assert status == 2 and override.partition("=")[0] in error
    assert not Path("runs").exists()


def test_a_typed_key_may_repeat_the_models_value():
    saved("gemma2")
    config = typed(n_layer=2, attention_types=["local", "global"], n_inner=None, n_vocab=None, n_ctx=8)
    assert Inputs.of(config).config.n_embd == 32


def test_the_shape_in_a_config_for_another_model_is_replaced_with_a_note(capsys):
    saved("llama")
    Path("other.json").write_text(
        json.dumps({"n_layer": 5, "n_ctx": 64, "rotary_base": 7, "tokenizer": "gone"})
    )
    inputs = Inputs.of(Config.load("other.json", init_from="theirs"))
    assert (inputs.config.n_layer, inputs.config.n_ctx, inputs.config.rotary_base) == (2, 16, 500)
    assert inputs.data.tokenizer.n_vocab == 257
    assert "n_layer, rotary_base" in capsys.readouterr().err


def test_a_config_that_names_init_from_itself_has_its_rotary_keys_honoured():
    saved("llama")
    values = {"init_from": "theirs", "n_layer": 5, "n_ctx": 64, "rotary_base": 7}
    Path("tune.json").write_text(json.dumps(values))
    for config in Config.load("tune.json"), Config(values), Config({}).replace(**values):
        shaped = Inputs.of(config).config
        assert (shaped.n_layer, shaped.n_ctx, shaped.rotary_base) == (2, 64, 7)


def test_a_tokenizer_with_a_token_more_grows_the_embedding_and_the_head():
    model = saved("qwen2")
    Path("text.txt").write_text("a <tool> call\n" * 300)
    config = typed(tokenizer=extended(), datasets="text.txt", **TWO_BY_TWO)
    estimator = Estimator(config)
    logits, before = estimator.logits(IDS), logits_of(model)
    np.testing.assert_allclose(
        logits, np.concatenate([before, before.mean(-1, keepdims=True)], -1), atol=1e-4
    )
    start = weights_of(estimator)["token_embedding"][257]
    np.testing.assert_allclose(start, model.get_input_embeddings().weight.mean(0).detach(), atol=1e-6)

    estimator.train(max_steps=1).export("out")
    assert np.abs(weights_of(estimator)["token_embedding"][257] - start).max() > 1e-6
    assert Inputs.of(config).data.tokenizer.encode("a<tool>") == [97, 257]
    assert transformers.AutoTokenizer.from_pretrained("out").encode("a<tool>") == [97, 257]
    assert transformers.AutoModelForCausalLM.from_pretrained("out").lm_head.weight.shape == (258, 32)


def test_new_tokens_take_spare_rows_first_and_a_typed_n_vocab_adds_more():
    model = saved("llama", config={"vocab_size": 260})
    for overrides, n_vocab in [
        ({"tokenizer": extended("one")}, 260),
        ({"tokenizer": extended("four", "<a>", "<b>", "<c>", "<d>")}, 261),
        ({"tokenizer": "four", "n_vocab": 320}, 320),
    ]:
        inputs = Inputs.of(typed(**overrides)).reopened()
        assert inputs.config.n_vocab == n_vocab and inputs.data.tokenizer.n_vocab > 257
    rows = Grown.of(inputs.source).read("token_embedding", (320, 32), (slice(300, 302), slice(8, 16)))
    np.testing.assert_allclose(rows, [model.lm_head.weight.mean(0)[8:16].tolist()] * 2, atol=1e-6)


def test_a_tokenizer_that_gives_old_ids_other_meanings_is_an_error():
    saved("llama")
    with pytest.raises(InputError, match=r"tokenizer: gpt2 does not extend.*id 0"):
        Inputs.of(typed(tokenizer="gpt2"))
