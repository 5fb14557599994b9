"""What a user does with a masked model, and with one that was trained by entmax."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from entmax import entmax_bisect, entmax_bisect_loss
from model.variants import with_reference
from reference import Reference
from support import (
    TWO_BY_TWO,
    command,
    perturbed,
    random_ids,
    random_input_fn,
    relative_error,
    small,
    weights_of,
)
from vocabularies import save_tokenizer

from gpt_mesh import Config, Estimator, InputError
from gpt_mesh.cli import gpt_neo
from gpt_mesh.mesh.shim import tf
from gpt_mesh.tokenizer import load_tokenizer

MASK, CLS = 257, 258
MASKED = {"mlm_training": True, "mlm_mask_id": MASK, "mlm_cls_token_id": CLS, "n_vocab": 259}
TEXT = "To be, or not to be, that is the question."


@pytest.fixture(scope="module")
def run(one_device):
    return one_device.run(MASKED).config.model_path


@pytest.fixture(scope="module")
def loaded(run):
    estimator = perturbed(Estimator.load(run, **TWO_BY_TWO | {"layout": "batch:x,sequence:y"}), std=0.3)
    return estimator, Reference(estimator.config, weights_of(estimator))


def test_masks_are_filled_in_turn_with_what_plain_pytorch_finds_likeliest(loaded):
    estimator, reference = loaded
    prompts = ["To [MASK]e or[MASK][MASK]ot", "[MASK]b", [97, MASK, 99]]
    rows = [[*b"To ", MASK, *b"e or", MASK, MASK, *b"ot"], [MASK, 98], [97, MASK, 99]]
    for prompt, row, result in zip(prompts, rows, estimator.predict(prompts, temperature=0), strict=True):
        new = []
        while MASK in row:
            new.append(int(reference.logits([[CLS, *row]])[0, 1 + row.index(MASK), :MASK].argmax()))
            row[row.index(MASK)] = new[-1]
        assert result.pop("finish_reason") == "stop"
        assert result == {"prompt": prompt, "text": load_tokenizer("bytes").decode(row), "ids": new}


def test_a_filling_depends_on_the_seed_and_not_on_the_other_prompts(loaded):
    def ids(prompts, seed):
        return loaded[0].predict(prompts, seed=seed)[-1]["ids"]

    prompt = "a[MASK][MASK][MASK]"
    assert ids([prompt], 1) == ids(["a longer [MASK]", prompt], 1) != ids([prompt], 2)


def test_logits_see_both_ways_but_no_padding_here_and_in_a_saved_model(loaded):
    (estimator, reference), ids = loaded, random_ids(2, 9)
    expected = reference.logits(ids).detach().numpy()
    assert relative_error(estimator.logits(ids), expected) < 1e-5
    estimator.export("saved", "saved_model")
    saved = tf.saved_model.load("saved")
    assert relative_error(saved.logits(ids).numpy(), expected) < 1e-5
    assert list(saved.signatures) == ["serving_default"]


def test_eval_gives_the_loss_of_the_masked_tokens_of_a_text_of_any_length():
    # All of "e" is hidden and nothing else, so the masks are known without the product's random numbers.
    others = [id_ for id_ in range(257) if id_ != ord("e")]
    settings = {"mlm_mask_prob": 1, "mlm_same_token_prob": 0, "mlm_mask_ignore_ids": others, "n_layer": 1}
    estimator, reference = with_reference(**MASKED | settings | {"mlm_cls_token_id": None})
    Path("text.txt").write_text(TEXT)
    ids, losses = np.array([*TEXT.encode(), 256]), []
    for row in np.split(ids, [16, 32]):
        logits = reference.logits([np.where(row == ord("e"), MASK, row).tolist()])[0, row == ord("e")]
        losses += (-logits.log_softmax(-1)[:, ord("e")]).tolist()
    result = estimator.evaluate(data="text.txt")
    assert (result["tokens"], result["loss"]) == (TEXT.count("e"), pytest.approx(np.mean(losses), rel=1e-5))
    assert result["bits_per_byte"] is None and "masked tokens" in result["protocol"]


def test_eval_hides_the_same_tokens_at_any_batch_size_and_on_any_mesh(run):
    Path("text.txt").write_text(TEXT * 10)
    one = Estimator.load(run, eval_batch_size=3).evaluate(data="text.txt")
    four = Estimator.load(run, eval_batch_size=16, **TWO_BY_TWO).evaluate(data="text.txt")
    assert (four["tokens"], four["loss"]) == (one["tokens"], pytest.approx(one["loss"], rel=1e-5))
    assert 0.1 < one["tokens"] / len(TEXT * 10) < 0.2


def test_the_command_lines_print_a_filled_prompt_once(run, capsys):
    status, out, _ = command(capsys, "sample", run, "--prompt", "To [MASK]e", "--temperature", 0)
    assert status == 0 and out.startswith("To ") and out.endswith("e\n") and "MASK" not in out
    Path("masked.json").write_text(json.dumps(small(**MASKED, model_path=run).given))
    Path("prompt.txt").write_text("To [MASK]e")
    assert gpt_neo.main(["--model", "masked.json", "--predict", "--prompt", "prompt.txt"]) == 0
    written = Path("predictions_nosacred_3.txt").read_text()
    assert written.count("To ") == 1 and "MASK" not in written


def test_a_mask_takes_the_space_before_it_where_words_do_and_may_be_the_tokenizers_own(monkeypatch):
    save_tokenizer("byte-fallback", "pieces")
    tokenizer, seen = load_tokenizer("pieces"), []
    mask = next(id_ for id_, token in tokenizer.special_tokens.items() if token == "<pad>")
    monkeypatch.setattr(
        "gpt_mesh.evaluation.scorer.Scorer.logits_at",
        lambda _, ids, *rest: seen.append(ids.tolist()) or np.zeros((len(ids), tokenizer.n_vocab)),
    )
    config = small(mlm_training=True, mlm_mask_id=mask, tokenizer="pieces", n_vocab=None)
    Estimator(config).predict(["the [MASK] sat", "the <pad> sat"])
    the, _, *sat = tokenizer.encode("the cat sat")
    assert seen == [[[1, the, mask, *sat]] * 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("eval --task lambada", "task lambada: needs a model that predicts the next token"),
        ("eval --stride 4", "stride: needs"),
        ("eval --data pairs.jsonl", "pairs or conversations: needs"),
        ("eval mlm_training=false", "mlm_training: is true in"),
        ("sample --chat --prompt Hi", "--chat: needs"),
        ("sample --prompt Hi", "has no mask"),
        ("sample --prompt [MASK] --max-new-tokens 3", "max_new_tokens: needs"),
        ("sample --prompt " + "[MASK]" * 16, "has 17 tokens, and the context 16"),
        ("export --output-dir out", "Use the format saved_model"),
        ("export --output-dir out --format peft", "format peft: needs"),
    ],
)
def test_what_a_masked_model_cannot_do_is_an_error(run, capsys, arguments, message):
    Path("pairs.jsonl").write_text('{"prompt": "To be", "completion": " or not"}\n')
    name, *rest = arguments.split()
    status, out, err = command(capsys, name, run, *rest)
    assert status != 0 and message in err and not out and not Path("out").exists()


def test_the_harness_and_conversations_refuse_a_masked_model(loaded):
    from gpt_mesh import HarnessModel

    with pytest.raises(InputError, match="HarnessModel: needs"):
        HarnessModel(loaded[0])
    with pytest.raises(InputError, match="A conversation: needs"):
        loaded[0].predict([{"role": "user", "content": "[MASK]"}])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mlm_mask_id": None}, "mlm_mask_id: mlm_training needs it"),
        ({"n_vocab": 257}, "mlm_mask_id: 257 is not a token.*n_vocab=259"),
        ({"mlm_cls_token_id": MASK}, "mlm_cls_token_id: 257 is mlm_mask_id too"),
        ({"mlm_mask_prob": 0}, "mlm_mask_prob: at 0"),
        ({"mlm_mask_prob": 15}, "mlm_mask_prob: must be at most 1"),
        ({"mlm_random_token_prob": 0.95}, "add up to over 1"),
        ({"mlm_mask_ignore_ids": [1, 300]}, "mlm_mask_ignore_ids: 300"),
        ({"eval_tasks": ["lambada"]}, "eval_tasks: needs"),
    ],
)
def test_a_wrong_key_of_masking_is_named(change, message):
    with pytest.raises(InputError, match=message):
        small(**MASKED | change)


def test_a_new_run_inherits_or_changes_the_objective_but_a_resumed_one_keeps_it(run, one_device):
    causal = one_device.run().config.model_path
    assert Estimator(Config({"init_from": run, "mlm_mask_prob": 0.3})).config.mlm_mask_id == MASK
    assert not Estimator(Config({"init_from": run, "mlm_training": False})).config.mlm_training
    Path("tune.json").write_text(json.dumps({"init_from": causal}))
    assert Estimator(Config.load("tune.json", **MASKED)).logits([[MASK]]).shape == (1, 1, 259)
    with pytest.raises(InputError, match="holds another model: its mlm_training is true"):
        Estimator(small(n_vocab=259, model_path=run))


@pytest.mark.parametrize(
    ("first", "then", "expected"),
    [
        ({}, {}, ("next_token", False, False)),
        ({"entmax_loss": True}, {}, ("entmax", False, True)),
        ({"entmax_loss": True}, {"objective": "masked"}, ("masked", True, False)),
        ({"objective": "masked"}, {"entmax_loss": True}, ("masked", True, True)),
        ({"objective": "entmax"}, {"entmax_loss": False}, ("next_token", False, False)),
        ({"objective": "mine"}, {"entmax_loss": False}, ("mine", False, False)),
    ],
)
def test_either_spelling_of_the_objective_overrides_the_other(first, then, expected):
    config = Config({"mlm_mask_id": 3, **first}).replace(**then)
    assert (config.objective, config.mlm_training, config.entmax_loss) == expected
    with pytest.raises(InputError, match="objective=entmax and mlm_training ask for different"):
        config.replace(objective="entmax", mlm_training=True)


def test_keys_that_the_objective_does_not_read_are_named_once(capsys):
    Estimator(small(entmax_loss=True, z_loss=0.1, mlm_mask_id=3, train_steps=1)).train(random_input_fn)
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "no effect" in line]
    assert "mlm_mask_id: no effect" in line and "z_loss: no effect" in line


def test_an_entmax_model_is_evaluated_by_its_own_loss_and_samples_only_its_support():
    estimator, ids = perturbed(Estimator(small(entmax_loss=True)), std=0.4), random_ids(4, 17)
    logits = Reference(estimator.config, weights_of(estimator)).logits(ids[:, :-1]).detach()
    expected = entmax_bisect_loss(logits.flatten(0, 1), torch.tensor(ids[:, 1:]).long().flatten(), alpha=1.3)
    result = estimator.evaluate(lambda _: tf.data.Dataset.from_tensor_slices(ids))
    assert (result["loss"], result["perplexity"]) == (pytest.approx(expected.mean().item(), rel=1e-5), None)

    support = entmax_bisect(logits[0, 3], alpha=1.3) > 0
    assert F.softmax(logits[0, 3], 0)[~support].sum() > 0.1  # So softmax would soon leave it.
    samples = estimator.predict(ids[0, :4].tolist(), max_new_tokens=1, num_samples=96)
    drawn = [id_ for sample in samples for id_ in sample["ids"]]
    assert support[drawn].all() and len(set(drawn)) > 1
