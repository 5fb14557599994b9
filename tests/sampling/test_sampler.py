"""`Estimator.predict`, against a reference that has no cache, and against itself on other meshes."""

import functools

import numpy as np
import pytest
from reference import Reference
from support import TWO_BY_TWO, perturbed, small, weights_of

from gpt_mesh import Estimator, InputError
from gpt_mesh.mesh.programs import Mesh
from gpt_mesh.mesh.shim import tf
from gpt_mesh.placement import packing
from gpt_mesh.tokenizer import load_tokenizer

PROMPTS = ["To be", "a", "The quick fox", ""]
GREEDY = {"temperature": 0, "max_new_tokens": 20}
DRAWN = {
    "max_new_tokens": 20,
    "num_samples": 2,
    "seed": 5,
    "top_k": 50,
    "top_p": 0.9,
    "repetition_penalty": 1.2,
}
VERSE = "a🙂b🎉 end. "


@functools.cache
def model(**settings):
    return perturbed(Estimator(small(**settings)), std=0.3)


def uncached(estimator, ids, count=20, penalty=1.0):
    reference, ids, new = Reference(estimator.config, weights_of(estimator)), list(ids), []
    while len(new) < count:
        logits = reference.logits([(ids + new)[-estimator.config.n_ctx :]])[0, -1].detach().numpy()
        for token in set(ids + new):
            logits[token] *= 1 / penalty if logits[token] > 0 else penalty
        if (token := int(logits.argmax())) == 256:
            break
        new.append(token)
    return new


def ids_of(results):
    return [result["ids"] for result in results]


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    """It says VERSE over and over, and ends a text at a question mark."""
    text = list(VERSE.encode()) * 4
    rows = [text[start : start + 17] for start in range(16)] + [[*b"Why?", 256] * 3 + [*b"Wh"]] * 4
    config = small(n_layer=2, train_steps=80, train_batch_size=20, model_path=tmp_path_factory.mktemp("run"))
    return Estimator(config).train(lambda _: tf.data.Dataset.from_tensor_slices(rows).repeat())


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"architecture": "llama", "n_kv_head": 2, "qk_norm": True, "n_ctx": 80},
        {
            "architecture": "gpt_neo",
            "attention_types": ("global", "local"),
            "local_attention_radius": 3,
            "num_mem_kv": 2,
            "no_weight_tie": True,
        },
        {"share_parameters": True},
    ],
    ids=["gpt2", "llama", "gpt_neo", "shared"],
)
def test_cached_decoding_agrees_with_uncached_within_the_context_and_past_it(settings):
    estimator = model(n_layer=2, **settings)
    count = estimator.config.n_ctx + 4
    results = estimator.predict(PROMPTS[:2], temperature=0, max_new_tokens=count)
    assert ids_of(results) == [uncached(estimator, prompt.encode(), count) for prompt in PROMPTS[:2]]
    assert max(map(len, ids_of(results))) == count


def test_the_repetition_penalty_covers_the_prompt_and_what_was_drawn_even_past_the_context():
    (ids,) = ids_of(model().predict("To be", repetition_penalty=3.0, **GREEDY))
    assert ids == uncached(model(), b"To be", penalty=3.0) != uncached(model(), b"To be")


@pytest.mark.parametrize(
    "mesh",
    [
        TWO_BY_TWO,
        {"device_count": 4, "mesh_shape": "x:2,y:2", "layout": "embd:x,vocab:y"},
        {"device_count": 4, "mesh_shape": "x:2,y:2", "layout": "sequence:x,heads:y"},
        {"device_count": 4, "mesh_shape": "x:2,y:2", "layout": "memory_length:x,features_per_head:y"},
        {"device_count": 3, "mesh_shape": "x:3", "layout": "batch:x"},
        {"device_count": 2, "mesh_shape": "x:2", "layout": "batch:x", "shard_state": "all"},
    ],
    ids=lambda mesh: f"{mesh['layout']} {mesh.get('shard_state', '')}",
)
def test_one_seed_gives_the_same_text_on_any_mesh(mesh):
    assert model(**mesh).predict(PROMPTS, **DRAWN) == model().predict(PROMPTS, **DRAWN)


def test_prompts_of_different_lengths_each_get_the_text_that_they_get_alone():
    together = model().predict(PROMPTS, **DRAWN)
    assert together == [result for prompt in PROMPTS for result in model().predict(prompt, **DRAWN)]
    assert together == model(predict_batch_size=3).predict(PROMPTS, **DRAWN)
    other_seed = model().predict(PROMPTS, **DRAWN | {"seed": 6})
    assert len({tuple(ids) for ids in ids_of(together + other_seed)}) == 16


@pytest.mark.parametrize(
    "settings",
    [
        {"architecture": "llama", "n_kv_head": 2, "scan_layers": True},
        {"architecture": "gpt_neo", "attention_types": ("linear", "local"), "local_attention_radius": 3},
    ],
    ids=["rotary in a loop", "linear and local"],
)
def test_prompts_that_are_packed_into_several_rows_continue_as_the_reference_does(settings, monkeypatch):
    monkeypatch.setattr(packing, "ROW_TOKENS", 16)
    estimator = model(n_layer=2, **settings)
    prompts = ["To be", "The quick fox", "or not", "a", "To be", "jumps over"]
    results = estimator.predict(prompts, temperature=0, max_new_tokens=3)
    assert ids_of(results) == [uncached(estimator, prompt.encode(), 3) for prompt in prompts]


def test_new_lengths_and_new_options_trace_nothing_more(monkeypatch):
    estimator, traced, launcher = Estimator(small(n_ctx=128)), [], Mesh.launcher
    monkeypatch.setattr(Mesh, "launcher", lambda *arguments: traced.append(1) or launcher(*arguments))
    for length in 2, 64, 65, 66, 97, 98:  # One for each pair of a width and a cache's length.
        estimator.predict("a" * length, max_new_tokens=1)
    count = len(traced)
    for length in range(1, 140):
        estimator.predict("a" * length, max_new_tokens=1)
    for n in range(40):
        options = {"temperature": n / 20, "top_k": n * 9, "top_p": 1 - n % 4 / 10, "entmax": n % 3 == 0}
        options |= {"repetition_penalty": 1 + n % 2, "seed": n, "stop": f"{n}", "max_new_tokens": n}
        estimator.predict("a", **options)
    assert len(traced) == count > 0


def test_id_0_is_a_token_and_not_padding():
    estimator = perturbed(Estimator(small(tokenizer="gpt2", n_vocab=None)), std=0.3)
    tokenizer = load_tokenizer("gpt2")
    assert tokenizer.encode("Wow!")[-1] == 0
    for prompt in "Wow!!!", "Wow!", "!":
        (result,) = estimator.predict(prompt, temperature=0, max_new_tokens=3)
        assert result["ids"] == uncached(estimator, tokenizer.encode(prompt), 3)
    assert ids_of(model().predict("Wow\0\0\0", **GREEDY)) == [uncached(model(), b"Wow\0\0\0")]


def test_a_prompt_longer_than_the_context_keeps_its_end_and_says_so(capsys):
    prompt = "A prompt of more than sixteen bytes"
    (result,) = model().predict(prompt, **GREEDY)
    assert (result["prompt"], result["ids"]) == (prompt, uncached(model(), prompt.encode()[-16:]))
    assert "35 tokens and the context 16" in capsys.readouterr().err


def test_an_empty_prompt_starts_from_end_of_text():
    assert ids_of(model().predict("", **GREEDY)) == [uncached(model(), [256])]


def test_ids_that_the_tokenizer_lacks_are_never_sampled():
    results = model(n_vocab=1000).predict("a", num_samples=16, max_new_tokens=15, temperature=5.0)
    drawn = np.concatenate(ids_of(results))
    assert len(drawn) > 150 and 200 < drawn.max() < 256


def test_an_emoji_that_spans_several_tokens_is_streamed_whole(reciter):
    pieces = []
    (result,) = reciter.predict("a", temperature=0, max_new_tokens=31, on_text=lambda _, x: pieces.append(x))
    assert "".join(pieces) == result["text"] == (VERSE * 2)[1:]
    assert len(pieces) > 5


def test_a_sample_ends_before_a_stop_string_which_is_never_streamed(reciter):
    pieces = []
    (result,) = reciter.predict(
        "a", temperature=0, stop=["never", "🎉 end"], on_text=lambda _, x: pieces.append(x)
    )
    assert ("".join(pieces), result["text"], result["ids"]) == ("🙂b", "🙂b", list("🙂b".encode()))


def test_a_sample_ends_at_end_of_text_while_the_others_go_on(reciter):
    results = reciter.predict(["Wh", "a"], temperature=0, max_new_tokens=15)
    assert [result["text"] for result in results] == ["y?", VERSE[1:]]


def test_asking_for_nothing_gives_nothing():
    assert model().predict([]) == []
    assert model().predict("a", max_new_tokens=0) == [
        {"prompt": "a", "text": "", "ids": [], "finish_reason": "length"}
    ]


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("a", {"temprature": 1}, 'Did you mean "temperature"'),
        ("a", {"temperature": -1}, "temperature: must be at least 0"),
        ("a", {"temperature": float("nan")}, "temperature: must be a number"),
        ("a", {"top_p": 1.5}, "top_p: must be at most 1"),
        ("a", {"stop": ""}, "stop: an empty string"),
        ([1.5], {}, "must be a string"),
        ([[1, 257]], {}, "id 257 is not a token"),
        ([{"role": "user", "content": "a"}], {}, "chat_template=chatml"),
    ],
)
def test_bad_options_are_refused_by_name(prompts, options, message):
    with pytest.raises(InputError, match=message):
        model().predict(prompts, **options)
