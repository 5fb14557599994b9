"""One text, one list of ids: in training, `eval`, `sample`, the harness and an export."""

import io
import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from support import ROOT, command, metrics_of, small
from vocabularies import KINDS, save_llama, save_tokenizer, turns, write_records

from gpt_mesh import Estimator, HarnessModel
from gpt_mesh.checkpoint import native
from gpt_mesh.documents.conversations import Conversation
from gpt_mesh.evaluation.scorer import Scorer
from gpt_mesh.inputs import Inputs
from gpt_mesh.sampling.engine import Engine
from gpt_mesh.sampling.options import SamplingOptions
from gpt_mesh.sampling.prompts import Prompts
from gpt_mesh.sampling.sample import Sample
from gpt_mesh.tokenizer.encoding import Encoder

GREEDY = {"temperature": 0, "max_new_tokens": 8}
# U+2581 is how a tokenizer of Llama's kind spells a space.
TEXT = st.lists(
    st.sampled_from(["the", " cat", "at", " ", "\n", "語"])
    | st.characters(codec="utf-8", exclude_characters="▁"),
    max_size=6,
).map("".join)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    model, tokenizer = save_llama(folder)
    return Estimator.load(folder), model, tokenizer, folder


def greedy(model, ids, count=8):
    new = model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)[0, len(ids) :].tolist()
    return [id_ for id_ in new if id_ not in np.atleast_1d(model.generation_config.eos_token_id)]


def summed_loss(model, before, after):
    labels = torch.tensor([[-100] * len(before) + after])
    return model(torch.tensor([before + after]), labels=labels).loss.item() * len(after)


@pytest.mark.parametrize("kind", KINDS)
def test_every_command_gives_the_model_the_ids_that_its_export_gives(kind, monkeypatch):
    save_tokenizer(kind, "own")
    config = small(tokenizer="own", n_vocab=None, n_ctx=64)
    estimator, fed, names = Estimator(config), [], itertools.count()
    estimator.export("out")
    theirs, harness = transformers.AutoTokenizer.from_pretrained("out"), HarnessModel(estimator)

    def draw(self, samples):
        fed.append(samples[0].prompt.ids)
        yield from ()

    def score(self, wanted, columns):
        fed.append([columns["ids"][0, 0], *columns["targets"][0]])
        return [np.zeros(columns["ids"].shape)]

    def score_ends(self, texts, _):
        fed.append(texts[0])
        return []

    monkeypatch.setattr(Engine, "run", draw)
    monkeypatch.setattr(Scorer, "score_ends", score_ends)
    monkeypatch.setattr(Scorer, "_run", score)

    @given(TEXT, TEXT.filter(str.strip))  # A record with an empty answer is skipped.
    @example("the c", "at")
    @example("", " cat")
    @settings(deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck))
    def check(prompt, completion):
        expected = theirs(prompt).input_ids or [theirs.eos_token_id]
        path = write_records(f"{next(names)}.jsonl", [{"prompt": prompt, "completion": completion}])
        ids, weights, _ = next(
            Inputs.fresh(config.replace(datasets=path)).data.corpus.batches(0, 1, n_vocab=999)
        ).values()
        learned = ids[0, 1:][weights[0] > 0].tolist()
        assert ids[0, : len(expected + learned)].tolist() == expected + learned
        # Such a tokenizer takes a text's first space for its own dummy.
        lost = " " if kind == "byte-fallback" else ""
        decoded = theirs.decode(expected + learned, skip_special_tokens=True)
        assert (decoded, learned[-1]) == ((prompt + completion).removeprefix(lost), theirs.eos_token_id)
        fed.clear()
        estimator.evaluate(data=path)
        estimator.predict(prompt)
        harness.generate_until([Instance("generate_until", {}, (prompt, {"max_gen_toks": 1}), 0)])
        assert fed == [expected + learned, expected, expected]
        if prompt.strip():
            harness.loglikelihood([Instance("loglikelihood", {}, (prompt, " x"), 0)])
            context = theirs(prompt.rstrip()).input_ids
            whole = context + theirs(prompt + " x").input_ids[len(context) :]
            assert fed[-1][: len(whole)] == whole

    check()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param({"architecture": "llama"}, marks=pytest.mark.long),
        pytest.param({"pack_examples": False}, marks=pytest.mark.long),
        pytest.param({"n_ctx": 8, "mask_documents": True}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_a_model_that_eval_calls_perfect_answers_all_of_its_prompts(settings):
    pairs = {"".join(word) + "=": "".join(word[::-1]) for word in itertools.product("abcd", repeat=3)}
    path = write_records(
        "a.jsonl", [{"prompt": prompt, "completion": answer} for prompt, answer in pairs.items()]
    )
    run = {"train_steps": 400, "train_batch_size": 32, "weight_decay": 0, "lr": 0.005, "warmup_steps": 20}
    estimator = Estimator(small(datasets=path, eval_datasets=path, **run | settings)).train()
    assert estimator.evaluate()["loss"] < 0.01
    assert [result["text"] for result in estimator.predict(list(pairs), **GREEDY)] == list(pairs.values())


@pytest.mark.parametrize(
    "settings",
    [
        {"device_count": 4, "mesh_shape": "x:2,y:2", "layout": "batch:x,sequence:y"},
        pytest.param(
            {"architecture": "gpt_neo", "axial_pos_emb": [4, 4], "z_loss": 0}, marks=pytest.mark.long
        ),
    ],
    ids=["learned", "axial"],
)
def test_packed_examples_have_the_loss_that_they_have_alone(settings):
    path = write_records("a.jsonl", [{"prompt": letter, "completion": letter * 2} for letter in "abcdefgh"])
    estimator = Estimator(small(datasets=path, lr=0, train_steps=1, train_batch_size=2, **settings)).train()
    assert metrics_of(estimator, "loss") == pytest.approx([estimator.evaluate(data=path)["loss"]], abs=1e-5)


def test_a_llama_has_the_loss_and_the_text_of_transformers_before_and_after_packed_training(llama):
    estimator, model, theirs, folder = llama
    pairs = [("the cat", " sat"), ("the", " cat sat"), ("a", " cat")]
    path = write_records("a.jsonl", [{"prompt": prompt, "completion": rest} for prompt, rest in pairs])
    cut = [(ids := theirs(a).input_ids, [*theirs(a + b).input_ids[len(ids) :], 2]) for a, b in pairs]
    loss = sum(summed_loss(model, *pair) for pair in cut) / sum(len(after) for _, after in cut)
    assert estimator.evaluate(data=path)["loss"] == pytest.approx(loss, abs=1e-4)
    expected = greedy(model, theirs("the cat").input_ids)
    assert estimator.predict("the cat", **GREEDY)[0]["ids"] == expected

    one_step = {"lr": 0, "train_steps": 1, "train_batch_size": 1, "precision": "float32"}
    Estimator.load(folder, datasets=path, **one_step, model_path="run").train()
    assert metrics_of("run", "loss") == pytest.approx([loss], abs=1e-4)
    tuned = Estimator.load("run")
    assert tuned.predict("the cat", **GREEDY)[0]["ids"] == expected
    tuned.export("out")
    exported = transformers.AutoTokenizer.from_pretrained("out")
    assert exported("the cat").input_ids == theirs("the cat").input_ids
    for name in "special_tokens_map", "model_max_length", "chat_template":
        assert getattr(exported, name) == getattr(theirs, name)


def test_a_character_of_several_fallback_bytes_comes_out_whole(llama):
    prompts = Prompts(Inputs.stored(str(llama[3]), None, {}).data.tokenizer, 999)
    sample, pieces = Sample(prompts.of("日本"), (), prompts.tokenizer, SamplingOptions()), []
    for id_ in llama[2].convert_tokens_to_ids([*(f"<0x{byte:02X}>" for byte in "語語".encode()), "▁cat"]):
        sample.append(np.array([[id_, 0.0]]))
        pieces.append(sample.fresh_text())
    assert (pieces, sample.result()["text"]) == (["", "", "語", "", "", "語", " cat"], "語語 cat")


def test_the_harness_cuts_a_long_context_and_reads_options_as_for_its_own_model(llama):
    estimator, model, theirs, _ = llama
    options = {"until": ["zzz"], "max_tokens": 6, "do_sample": False}
    requests = [Instance("generate_until", {}, (text, options), 0) for text in ("the cat sat " * 20, "a")]
    own = HFLM(model, tokenizer=theirs, device="cpu")
    assert HarnessModel(estimator).generate_until(requests) == own.generate_until(requests)


def test_a_models_generation_settings_are_the_defaults_and_end_a_sample(llama, capsys):
    _, model, theirs, _ = llama
    free = greedy(model, theirs("the cat").input_ids)
    own = {
        "eos_token_id": [2, free[4]],
        "repetition_penalty": 1.01,
        "do_sample": False,
        "no_repeat_ngram_size": 9,
    }
    model, _ = save_llama("own", **own)
    expected = greedy(model, theirs("the cat").input_ids)
    assert Estimator.load("own").predict("the cat")[0]["ids"] == expected and len(expected) <= 4
    assert "no_repeat_ngram_size" in capsys.readouterr().err
    Estimator.load("own").export("out")
    exported = transformers.GenerationConfig.from_pretrained("out")
    assert {key: getattr(exported, key) for key in own} == own
    assert exported.bos_token_id == transformers.AutoConfig.from_pretrained("out").bos_token_id == 1
    options = SamplingOptions.of({"top_p": 0.5}, {"do_sample": True, "temperature": 0.6, "top_p": 0.9})
    assert (options.temperature, options.top_p) == (0.6, 0.5)


def test_prompts_do_not_share_their_draws_and_may_be_ids(llama):
    estimator, _, theirs, _ = llama
    flat = {"temperature": 1e6, "max_new_tokens": 8}
    texts = estimator.predict(["cat", "act", "tac"], **flat)
    assert len({tuple(result["ids"]) for result in texts}) == 3
    assert estimator.predict(theirs("act").input_ids, **flat)[0]["ids"] == texts[1]["ids"]


def test_a_model_tuned_on_conversations_chats_here_and_in_transformers(llama, capsys, monkeypatch):
    chats = [turns("a", "cat", "e", "sat"), turns("t", "the", "e", "hat")]
    path = write_records("chats.jsonl", [{"messages": chat} for chat in chats])
    run = {"train_steps": 80, "train_batch_size": 2, "lr": 0.01, "model_path": "run"}
    Estimator.load(llama[3], datasets=path, **run).train()
    monkeypatch.setattr("sys.stdin", io.StringIO("t\ne\n"))
    assert command(capsys, "sample", "run", "--chat", "--interactive", "--temperature", 0)[1] == "the\nhat\n"
    flags = ["--temperature", 0, "--json", "--max-new-tokens", 5, "predict_batch_size=2"]
    _, out, error = command(
        capsys, "sample", "run", "--prompt", "<|end|>", "--prompt", "</s>", "--prompts", path, *flags
    )
    assert [json.loads(line)["text"] for line in out.splitlines()][2:] == ["sat", "hat"]
    which, line = error.splitlines()
    assert "run/checkpoint-00000080" in which
    assert "--chat" in line and "parse_special_tokens" in line
    Estimator.load("run").export("out")
    model = transformers.AutoModelForCausalLM.from_pretrained("out")
    theirs = transformers.AutoTokenizer.from_pretrained("out")
    asked = theirs.apply_chat_template(chats[0][:3], add_generation_prompt=True, return_dict=False)
    new = model.generate(torch.tensor([asked]), max_new_tokens=9)[0, len(asked) :]
    assert theirs.decode(new) == "sat<|end|>"


def test_a_run_keeps_its_template_when_the_file_changes_or_goes(capsys):
    source = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    Path("own.jinja").write_text(source)
    path = write_records("a.jsonl", [{"messages": turns("a", "b")}])
    config = small(datasets=path, chat_template="own.jinja", train_steps=1)
    fingerprint = Inputs.of(config).data.corpus.fingerprint
    Estimator(config).train()
    for change in lambda path: path.write_text("X" + source), Path.unlink:
        change(Path("own.jinja"))
        inputs = Inputs.of(config)
        assert (inputs.data.corpus.fingerprint, inputs.data.tokenizer.conventions.chat_template) == (
            fingerprint,
            source,
        )
    assert "own.jinja has changed" in capsys.readouterr().err


def test_a_run_on_conversations_from_before_the_checks_goes_on_with_its_ids():
    chat = [{"role": "developer", "content": "d"}, *turns("a", "b")]
    path = write_records("a.jsonl", [{"messages": chat}])
    config = small(datasets=path, chat_template="chatml", train_steps=1, n_ctx=96)
    Estimator(config).train()
    (stored,) = Path(config.model_path).glob("checkpoint-*/tokenizer_config.json")

    def text(**changes):
        inputs = Inputs.stored(config.model_path, None, changes)
        return inputs.data.tokenizer.decode(
            Encoder(inputs.data.tokenizer).chat_prompt(Conversation(chat[:2]))
        )

    assert text().startswith("<|im_start|>system\nd")
    settings = json.loads(stored.read_text())
    del settings["gpt_mesh"]["legacy_turns"]
    stored.write_text(json.dumps(settings))
    manifest = json.loads((marker := stored.with_name(native.MARKER)).read_text())
    manifest["files"][stored.name] = {"bytes": stored.stat().st_size}
    marker.write_text(json.dumps(manifest | {"checksum": native.checksum(manifest)}))
    assert text().startswith("<|im_start|>developer\nd")
    assert text(model_path="new").startswith("<|im_start|>system\nd")
    assert text(datasets=write_records("b.jsonl", [{"messages": chat}])).startswith("<|im_start|>system\nd")


def test_a_run_on_pairs_from_before_the_record_resumes_and_samples_as_it_was_trained():
    shutil.copytree(ROOT / "tests/released/v1-pairs", ".", dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text())
    assert Inputs.stored("run", None, {}).data.corpus.fingerprint == expected["fingerprint"]
    np.testing.assert_allclose(
        metrics_of(Estimator.load("run").train(), "loss"), expected["losses"], rtol=1e-4
    )
    Path("pairs.jsonl").unlink()  # The new checkpoint has the record.
    estimator = Estimator.load("run")
    assert (
        estimator.predict("ab=", **GREEDY)[0]["ids"] == estimator.predict([256, *b"ab="], **GREEDY)[0]["ids"]
    )
    estimator.export("out")
    assert transformers.AutoTokenizer.from_pretrained("out")("ab=").input_ids == [256, *b"ab="]


@pytest.mark.long
def test_smollm2_instruct_has_the_ids_and_the_greedy_reply_of_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    theirs, estimator = transformers.AutoTokenizer.from_pretrained(name), Estimator.load(f"hf:{name}")
    chat = turns("What is the capital of Norway?", "Oslo.", "And of Sweden?", "Stockholm.")
    inputs = Inputs.stored(f"hf:{name}", None, {"datasets": write_records("a.jsonl", [{"messages": chat}])})
    ids = next(inputs.data.corpus.batches(0, 1, n_vocab=49152))["ids"][0].tolist()
    expected = theirs.apply_chat_template(chat, return_dict=False)[:-1]  # Without the last line break.
    assert ids[: len(expected)] == expected
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    results = estimator.predict([chat[:1], chat[:3]], temperature=0, max_new_tokens=30)
    for result in results:
        asked = theirs.apply_chat_template(result["prompt"], add_generation_prompt=True, return_dict=False)
        assert result["ids"] == greedy(model, asked, 30)
    assert results[0]["text"] == "The capital of Norway is Oslo."


@pytest.mark.parametrize("prefix", [[], ["the"]], ids=["a new turn", "a turn that has begun"])
def test_the_harness_applies_the_chat_template_as_for_its_own_model(llama, prefix):
    estimator, model, theirs, _ = llama
    ours, own = HarnessModel(estimator), HFLM(model, tokenizer=theirs, device="cpu")
    text = ours.apply_chat_template(turns("cat", *prefix), add_generation_prompt=not prefix)
    assert text == own.apply_chat_template(turns("cat", *prefix), add_generation_prompt=not prefix)
    scored = [Instance("loglikelihood", {}, (text, " cat"), 0)]
    assert ours.loglikelihood(scored)[0][0] == pytest.approx(own.loglikelihood(scored)[0][0], abs=1e-4)
    drawn = [Instance("generate_until", {}, (text, {"until": ["zzz"], "max_gen_toks": 4}), 0)]
    assert ours.generate_until(drawn) == own.generate_until(drawn) != [""]
    assert ours.chat_template(True) == theirs.chat_template and ours.tokenizer_name
