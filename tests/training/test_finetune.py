"""`gpt-mesh finetune`, and what else is worked out when a config leaves it open."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support import ROOT, TWO_BY_TWO, as_overrides, command, metrics_of, small, text_config
from vocabularies import save_tokenizer, turns, write_records

from gpt_mesh import Config, Estimator, Hook, InputError
from gpt_mesh.config import fitting, shipped_folder
from gpt_mesh.inputs import Inputs
from gpt_mesh.planning import advice
from gpt_mesh.planning.hardware import named_hardware
from gpt_mesh.planning.plan import make_plan
from gpt_mesh.training import preflight

QUICK = ["precision=float32", "train_steps=4"]


def sums(count, start=0):
    return [turns(f"{n} and {n % 7}?", f"the cat sat {n % 7}") for n in range(start, start + count)]


def chats(path, conversations):
    return write_records(path, [{"messages": messages} for messages in conversations])


@pytest.fixture
def theirs():
    """A small Llama in ./base with 512 positions, and its tokenizer."""
    save_tokenizer("byte-fallback", "base")
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=512, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    model.save_pretrained("base")
    return model, tokenizer


def ids_of(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]


def loss_of_replies(model, tokenizer, conversations):
    losses = []
    for messages in conversations:
        start = len(ids_of(tokenizer, messages[:1], add_generation_prompt=True))
        ids = torch.tensor(ids_of(tokenizer, messages)[:-1])  # Without the line break after the end token.
        logits = model(ids[None, :-1]).logits[0, start - 1 :]
        losses += torch.nn.functional.cross_entropy(logits, ids[start:], reduction="none").tolist()
    return np.mean(losses)


def fitted(name="finetune", **keys):
    return Inputs.of(Config.load(name, **{"init_from": "base", "datasets": "chats.jsonl"} | keys))


def epochs_of(inputs):
    return preflight.train_steps(inputs) * inputs.config.batch_size / inputs.data.corpus.sequences_per_epoch


def test_a_model_and_data_are_all_that_it_needs(theirs, capsys):
    Path("data").mkdir()
    chats("data/train.jsonl", sums(60))
    chats("data/validation.jsonl", held_out := sums(8, 100))
    status, out, err = command(capsys, "finetune", "base", "data", "precision=float32")
    assert status == 0
    log, config = metrics_of("runs/finetune"), Estimator.load("runs/finetune").config
    assert [line["step"] for line in log] == list(range(1, config.train_steps + 1))
    assert ["eval_loss_before" in line for line in log[:2]] == [True, False]
    assert f"{len(log)} of {config.batch_size} x 64 tokens" in err and f"{config.lr:g} for adamw" in err

    assert command(capsys, "export", "runs/finetune", "--output-dir", "out")[0] == 0
    tuned = transformers.AutoModelForCausalLM.from_pretrained("out")
    before, after = (loss_of_replies(model, theirs[1], held_out) for model in (theirs[0], tuned))
    assert (log[0]["eval_loss_before"], log[-1]["eval_loss"]) == pytest.approx((before, after), abs=1e-4)
    assert after < 0.9 * before
    assert f"held-out loss {log[0]['eval_loss_before']:.4f} -> {log[-1]['eval_loss']:.4f}" in out
    prompt = torch.tensor([ids_of(theirs[1], held_out[0][:1], add_generation_prompt=True)])
    reply = tuned.generate(prompt, max_new_tokens=3, do_sample=False)[0, prompt.shape[1] :]
    shown = out.partition("reply:\n")[2]
    assert "100 and 2?" in out and shown.strip().startswith(
        theirs[1].decode(reply, skip_special_tokens=True).strip()
    )

    status, _, err = command(capsys, "finetune", "base", "data", "precision=float32")
    assert status == 0 and "already" in err


def test_it_fits_the_same_settings_on_any_mesh_and_resumes_with_the_loss_before(theirs, capsys):
    chats("chats.jsonl", sums(60))
    line = ["finetune", "base", "chats.jsonl", "lora_rank=2", *QUICK]
    _, straight, _ = command(capsys, *line)
    config = Config.load("finetune", init_from="base", datasets="chats.jsonl", model_path="mesh")
    Estimator(config.replace(lora_rank=2, precision="float32", train_steps=4, **TWO_BY_TWO)).train(
        max_steps=2
    )
    status, resumed, _ = command(capsys, *line, "model_path=mesh", *as_overrides(TWO_BY_TWO))
    np.testing.assert_allclose(metrics_of("mesh", "loss"), metrics_of("runs/finetune", "loss"), rtol=1e-4)
    losses = [
        list(map(float, re.match(r"held-out loss (\S+) -> (\S+)", out).groups()))
        for out in (straight, resumed)
    ]
    assert status == 0 and losses[1] == pytest.approx(losses[0], abs=2e-4)


@pytest.mark.parametrize("name", ["gpt2_small", "gpt3_XL", "tiny_ngram"])
def test_under_init_from_a_pretraining_config_gives_nothing_that_was_not_typed(theirs, name):
    chats("chats.jsonl", sums(1000))
    expected = dict(fitted().config) | {"tokenizer": None}
    replaced = Inputs.of(Config.load(name).replace(init_from="base", datasets="chats.jsonl"))
    for inputs in fitted(name), replaced:
        assert dict(inputs.config) | {"tokenizer": None} == expected
    config = inputs.config
    assert config.model_path == "runs/finetune" and 1 <= epochs_of(inputs) < 3.1
    assert 0 < config.warmup_steps <= preflight.train_steps(inputs) / 10 < 1000
    assert 0 < config.steps_per_checkpoint <= preflight.train_steps(inputs) / 2 + 1
    typed = fitted(name, lr=0.5, warmup_steps=900, train_batch_size=3, n_ctx=200).config
    assert (typed.lr, typed.warmup_steps, typed.batch_size, typed.n_ctx) == (0.5, 900, 3, 200)


@pytest.mark.parametrize("count", [20, 1000])
def test_three_epochs_are_three_epochs(theirs, count):
    chats("chats.jsonl", sums(count))
    inputs = fitted("gpt2_small", train_epochs=3)
    assert 3 <= epochs_of(inputs) < 3.1 and inputs.config.warmup_steps <= preflight.train_steps(inputs) / 10


@pytest.mark.parametrize("length", [{"train_epochs": 3}, {"train_tokens": 10**6}, {"train_steps": 100}])
def test_from_scratch_an_untyped_batch_and_warm_up_do_not_swallow_the_run(length):
    inputs = Inputs.of(Config.load("gpt2_small", datasets="python-docs", tokenizer="bytes", **length))
    assert (
        preflight.train_steps(inputs) >= 32
        and inputs.config.warmup_steps <= preflight.train_steps(inputs) / 10
    )
    assert "train_epochs" not in length or 3 <= epochs_of(inputs) < 3.1
    typed = Config.load("gpt2_small", datasets="python-docs", tokenizer="bytes", warmup_steps=700, **length)
    config = Inputs.of(typed.replace(train_batch_size=512)).config
    assert (config.batch_size, config.warmup_steps) == (512, 700)


def test_a_shipped_recipe_at_its_own_length_is_as_its_file_says():
    for path in shipped_folder().glob("*.json"):
        if path.stem != "finetune":
            inputs, stated = Inputs.of(Config.load(path.stem)).for_training(), json.loads(path.read_text())
            resolved = fitting.for_pretraining(Config.load(path.stem), None).resolved
            assert inputs.config.train_steps == stated["train_steps"] and resolved.items() >= stated.items()


def test_the_context_fits_the_longest_example_and_samples_still_get_the_models(theirs, capsys):
    long = turns("what " * 40, "so")
    chats("chats.jsonl", sums(30))
    chats("long.jsonl", [long])
    needed = len(ids_of(theirs[1], long)) - 2
    for keys in {"datasets": ["chats.jsonl", "long.jsonl"]}, {"eval_datasets": "long.jsonl"}:
        assert needed <= fitted(**keys).config.n_ctx < needed + 64
    assert "longer than" not in capsys.readouterr().err
    assert fitted(datasets="long.jsonl", train_batch_tokens=1024).config.n_ctx == 256
    chats("huge.jsonl", [turns("what " * 400, "so")])
    assert fitted(datasets="huge.jsonl").config.n_ctx == 512

    assert command(capsys, "finetune", "base", "chats.jsonl", "lr=0", *QUICK)[0] == 0
    estimator, ids = Estimator.load("runs/finetune"), torch.tensor([ids_of(theirs[1], long)])
    assert estimator.config.n_ctx == 64
    np.testing.assert_allclose(estimator.logits(ids.numpy()), theirs[0](ids).logits.detach(), atol=1e-4)
    (sample,) = estimator.predict([ids[0].tolist()], max_new_tokens=4, temperature=0)
    assert sample["ids"] == theirs[0].generate(ids, max_new_tokens=4, do_sample=False)[0, -4:].tolist()
    assert "only its end" not in capsys.readouterr().err


def test_a_short_text_is_cut_into_enough_sequences_and_notes_come_once(theirs, capsys):
    Path("text.txt").write_text("the cat sat on a mat. " * 200)
    assert fitted(datasets="text.txt").data.corpus.sequences_per_epoch >= 16
    assert fitted(datasets="python-docs").config.n_ctx == 512
    chats("chats.jsonl", [*sums(30), turns("no reply")])
    capsys.readouterr()
    preflight.check(fitted())
    assert capsys.readouterr().err.count("Skipped") == 1


def test_a_published_model_opened_by_its_path_trains_as_finetune_does(theirs):
    chats("chats.jsonl", sums(100))
    config = Inputs.stored("base", None, {"datasets": "chats.jsonl"}).for_training().config
    assert dict(config) == dict(fitted(model_path="runs/base").config)


def test_a_run_keeps_what_was_fitted_when_the_rules_and_the_defaults_change(theirs, monkeypatch, capsys):
    chats("chats.jsonl", sums(100))
    config = Config.load("finetune", init_from="base", datasets="chats.jsonl", precision="float32")
    began = dict(Estimator(config).train(max_steps=1).config)
    stored = json.loads(Path("runs/finetune/checkpoint-00000001/checkpoint.json").read_text())["config"]
    assert all(stored[key] == began[key] for key in ("lr", "train_steps", "warmup_steps", "n_ctx", "seed"))

    monkeypatch.setattr(fitting, "_EPOCHS", 9)
    monkeypatch.setattr(fitting, "_CONTEXT_STEP", 100)
    shutil.copytree(shipped_folder(), "later")
    Path("later/finetune.json").write_text(
        '{"lr_decay": "cosine", "beta2": 0.5, "shuffle": false, "seed": 3}'
    )
    monkeypatch.setattr("gpt_mesh.config.shipped.shipped_folder", lambda: Path("later"))
    later = Config.load("later/finetune.json", init_from="base", datasets="chats.jsonl", precision="float32")
    assert Inputs.fresh(later).config.n_ctx == 100
    assert dict(Inputs.of(later).config) == began == dict(Estimator.load("runs/finetune").config)
    assert Inputs.of(later.replace(lr=0.5)).config.lr == 0.5


@pytest.mark.parametrize("release", ["v1", "v1-pairs", "v2"])
def test_a_run_of_an_earlier_release_has_the_settings_that_it_logged(release):
    shutil.copytree(ROOT / "tests/released" / release, ".", dirs_exist_ok=True)
    logged = json.loads(Path("run/run.json").read_text())["config"]
    logged["eval_batch_size"] = min(logged["train_batch_size"], 16)
    now = json.loads(json.dumps(dict(Estimator.load("run").config), default=vars))
    same = logged.keys() - {"model_path", "datasets", "n_positions", *TWO_BY_TWO}
    assert {key: now[key] for key in same} == {key: logged[key] for key in same}


def test_if_all_weights_do_not_fit_the_error_names_a_rank_that_does():
    shape = {"architecture": "llama", "n_layer": 4, "n_embd": 4096, "n_head": 32, "n_vocab": 32000}
    config = Config(shape | {"init_from": "base", "n_ctx": 512, "precision": "auto"})
    hardware = named_hardware("t4")
    plan = make_plan(config, hardware)
    rank = re.search(r"does not fit.*with: lora_rank=(\d+)\n", advice.misfit_message(plan))[1]
    assert not plan.fits and make_plan(config.replace(lora_rank=int(rank)), hardware).fits


def test_plan_plans_it_in_either_spelling(theirs, capsys):
    chats("chats.jsonl", sums(100))
    lines = ["base", "chats.jsonl"], ["init_from=base", "datasets=chats.jsonl"]
    first, second = (
        json.loads(command(capsys, "plan", "finetune", *line, "--hardware", "t4", "--json")[1])
        for line in lines
    )
    assert first == second and (first["steps"], first["n_ctx"]) == (preflight.train_steps(fitted()), 64)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        (["finetune", "base"], "DATA"),
        (["finetune", "base", "lora_rank=8"], "a model and data"),
        (["finetune", "base", "gone.jsonl"], "gone.jsonl"),
        (["finetune", "gone", "chats.jsonl"], "gone: no such model"),
        (["finetune", "base", "chats.jsonl", "datasets=other"], "datasets: is given as DATA"),
        (["train", "finetune", "datasets=chats.jsonl"], "init_from=MODEL"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(theirs, line, named, capsys):
    chats("chats.jsonl", sums(10))
    status, _, error = command(capsys, *line)
    assert status == 2 and named in error and not Path("runs").exists()


def test_a_model_without_a_hugging_face_form_says_so_before_its_first_step(capsys):
    Estimator(text_config("run", ngram_embeddings=[64], train_steps=1)).train()
    assert re.search(r"(?s)no Hugging Face form.*ngram_embeddings.*step 1/1", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda estimator: estimator.train(5), "max_steps=5"),
        (lambda estimator: estimator.evaluate("text.txt"), "data=PATH"),
        (lambda estimator: estimator.train(hooks=[print]), "Subclass gpt_mesh.Hook"),
        (lambda estimator: estimator.train(hooks=[Hook]), "an instance"),
    ],
)
def test_a_wrong_argument_from_python_is_an_input_error(call, named):
    with pytest.raises(InputError, match=named):
        call(Estimator(small()))


def test_a_config_that_leaves_nothing_to_fit_keeps_its_own_settings():
    Estimator(small()).export("base")
    config = text_config("run", init_from="base", tokenizer=None, opt_name="adafactor")
    assert Estimator(Config(config.given)).train().config.opt_name == "adafactor"
