"""GGUF files, run by llama.cpp itself."""

import pydoc_data.topics
from pathlib import Path

import gguf
import llama_cpp
import pytest
import tokenizers
import transformers
from support import command, perturbed, small
from vocabularies import TEMPLATE, byte_fallback, turns, write_records

from gpt_mesh import Estimator, InputError, files
from gpt_mesh.export.llama_cpp.vocabulary import RULES

PROSE = "\n".join(text for _, text in sorted(pydoc_data.topics.topics.items()))[:60_000]
TEXTS = [
    "Hello, world! It's 12345.678 o'clock; THEY'RE here... isn't it? camelCase/HTTPServer",
    "  two spaces,\ttabs\n\n\nlines \r\n and a trailing space ",
    "café Straße Привет 日本語のテキスト हिन्दी 🙂👍🏽",
    "def f(x):\n    return x**2  # the cat sat\n",
    PROSE[5000:6000],
]
LLAMA = {"architecture": "llama", "n_kv_head": 2}
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 16}
LONGROPE = YARN | {"rope_type": "longrope", "short_factor": [1, 1, 1], "long_factor": [2, 5, 9]}
GEMMA = {"local_attention_radius": 4, "n_kv_head": 2, "head_size": 16, "query_pre_attn_scalar": 5}
MODELS = {
    "gpt2": {"no_weight_tie": True},
    "gpt-neo": {"architecture": "gpt_neo"},
    "gptneox": {"architecture": "gpt_neox", "rotary_fraction": 0.5},
    "llama": LLAMA | {"rotary_scaling": YARN | {"rope_type": "llama3"}, "no_weight_tie": True},
    "llama with biases": LLAMA | {"bias": True, "qkv_bias": True, "head_size": 16, "rotary_scaling": YARN},
    "qwen2": {
        "architecture": "qwen2",
        "n_kv_head": 2,
        "rotary_scaling": {"rope_type": "linear", "factor": 2},
    },
    "qwen3 with LoRA": LLAMA | {"qk_norm": True, "head_size": 16, "lora_rank": 2},
    "gemma2": GEMMA | {"architecture": "gemma2", "attention_softcap": 2.0, "logit_softcap": 3.0},
    "gemma3": GEMMA
    | {
        "architecture": "gemma3",
        "attention_types": ["local", "global"],
        "rotary_scaling": YARN,
        "rotary_base": 50,
    },
    "mixtral": {"architecture": "mixtral", "n_kv_head": 2},
    "qwen3moe": {"architecture": "qwen3_moe", "moe_params": {"moe_top_k": 3, "moe_hidden_size": 24}},
    "smollm3": {"architecture": "smollm3", "n_layer": 4, "n_kv_head": 2},
    "phi3": {"architecture": "phi3", "n_kv_head": 2, "rotary_fraction": 0.75, "rotary_scaling": LONGROPE},
    "olmo2": {"architecture": "olmo2", "n_kv_head": 2},
    "qwen35 with LoRA": {
        **{
            "architecture": "qwen3_5",
            "attention_types": ["delta", "global"],
            "head_size": 32,
            "n_kv_head": 2,
        },
        **{"delta_value_heads": 6, "delta_head_size": 16, "lora_rank": 2},
    },
}


@llama_cpp.needed
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_computes_each_architecture_as_we_do(name):
    estimator = perturbed(Estimator(small(**{"n_layer": 2, "n_ctx": 64} | MODELS[name])), std=0.25)
    estimator.export("out", "gguf")
    with llama_cpp.serving("out") as post:
        llama_cpp.assert_continues_alike(post, estimator, list(b"To be, or not to be"))


def save_byte_level(splits, skips_merges):
    kinds = tokenizers.pre_tokenizers
    steps = [
        kinds.Digits(individual_digits=True)
        if one == "digits"
        else kinds.Split(tokenizers.Regex(one), "isolated")
        for one in splits
        if one != "GPT-2's"
    ]
    # Merges that were learned without any splitting show each place where two rules differ.
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=skips_merges))
    backend.pre_tokenizer = kinds.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=900,
        initial_alphabet=kinds.ByteLevel.alphabet(),
        special_tokens=["</s>"],
        show_progress=False,
    )
    backend.train_from_iterator(TEXTS, trainer)
    backend.pre_tokenizer = kinds.Sequence([*steps, kinds.ByteLevel(False, use_regex="GPT-2's" in splits)])
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_tokens(["Server"])
    backend.save("tokenizer.json")


def assert_same_ids(post, estimator):
    for text in TEXTS:
        assert post("tokenize", content=text, add_special=True)["tokens"] == estimator.tokenizer.encode(text)


@llama_cpp.needed
@pytest.mark.parametrize("rule", [*RULES.values(), "bytes", "byte fallback"])
def test_llama_cpp_gives_our_ids(rule):
    if rule == "byte fallback":
        byte_fallback(prepends=True).save("tokenizer.json")
    elif rule != "bytes":
        save_byte_level(*next(key for key, name in RULES.items() if name == rule))
    estimator = Estimator(small(tokenizer="bytes" if rule == "bytes" else "tokenizer.json", n_vocab=1000))
    estimator.export("out", "gguf")
    with llama_cpp.serving("out") as post:
        assert_same_ids(post, estimator)


def assert_chats_alike(post, estimator, chats):
    for chat in chats:
        (ours,) = estimator.predict([chat], temperature=0, max_new_tokens=40)
        theirs = post("v1/chat/completions", messages=chat, temperature=0, max_tokens=40)
        assert theirs["usage"]["prompt_tokens"] == len(estimator.tokenizer.encode(chat))
        assert theirs["choices"][0]["message"]["content"] == ours["text"] != ""
        assert theirs["choices"][0]["finish_reason"] == ours["finish_reason"] == "stop"
        assert theirs["usage"]["completion_tokens"] == len(ours["ids"]) + 1


@llama_cpp.needed
@pytest.mark.parametrize("prepends", [True, False])
def test_a_chat_has_our_ids_where_a_dummy_space_opens_a_text(prepends):
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_fallback(prepends), bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained("own")
    estimator, chat = Estimator(small(tokenizer="own", n_vocab=None)), turns("the cat", "sat", "é")
    estimator.export("out", "gguf")
    with llama_cpp.serving("out") as post:
        text = post("apply-template", messages=chat)["prompt"]
        assert post("tokenize", content=text, add_special=True)["tokens"] == estimator.tokenizer.encode(chat)


@llama_cpp.needed
def test_a_chat_model_from_scratch_replies_alike_and_eight_bits_cost_under_a_percent(capsys):
    Path("text.txt").write_text(PROSE)
    chats = [turns(f"What is {n} and {n}?", f"That makes {2 * n}.") for n in range(8)]
    write_records("chats.jsonl", [{"messages": chat} for chat in chats])
    shape = ["n_layer=2", "n_embd=64", "n_inner=128", "n_ctx=64", "train_steps=150", "eval_steps=0"]
    for words in [
        [
            "train-tokenizer",
            "text.txt",
            "--output-dir",
            "own",
            "--vocab-size",
            400,
            "--special-token",
            "<|end|>",
        ],
        [
            "train",
            "tiny_modern",
            'datasets=["text.txt","chats.jsonl"]',
            "tokenizer=own",
            "chat_template=own.jinja",
            *shape,
            "model_path=run",
            "precision=float32",
        ],
        *(
            ["export", "run", "--format", "gguf", "--output-dir", x, "--dtype", x]
            for x in ("float32", "q8_0", "q4_0", "bfloat16")
        ),
    ]:
        Path("own.jinja").write_text(TEMPLATE.replace("{{ bos_token }}", ""))
        status, _, errors = command(capsys, *words)
        assert status == 0, errors
    estimator = Estimator.load("run")
    with llama_cpp.serving("float32") as post:
        assert_same_ids(post, estimator)
        assert_chats_alike(post, estimator, [chat[:1] for chat in chats[:3]])
    exact = llama_cpp.perplexity("float32", "text.txt", 64)
    for dtype, most in {"q8_0": 0.01, "bfloat16": 0.01, "q4_0": 0.2}.items():
        assert 0 < abs(llama_cpp.perplexity(dtype, "text.txt", 64) / exact - 1) < most
    assert 'PARAMETER stop """<|end|>"""' in Path("q8_0/Modelfile").read_text()


@pytest.mark.long
@llama_cpp.needed
def test_smollm2_with_merged_adapters_replies_alike(capsys, record_property):
    Path("text.txt").write_text(PROSE)
    write_records(
        "chats.jsonl",
        [{"messages": turns(f"Who is number {n}?", f"Mesh {n}, of course.")} for n in range(16)],
    )
    keys = ["lora_rank=8", "train_steps=8", "lr=0.002", "precision=float32", "model_path=run"]
    assert command(capsys, "finetune", "hf:HuggingFaceTB/SmolLM2-135M-Instruct", "chats.jsonl", *keys)[0] == 0
    estimator = Estimator.load("run")
    for dtype in "float32", "q8_0":
        estimator.export(dtype, "gguf", dtype=dtype)
    with llama_cpp.serving("float32") as post:
        assert_same_ids(post, estimator)
        assert_chats_alike(
            post, estimator, [turns("Who is number 3?"), turns("Hi", "Hello.", "Name a colour.")]
        )
    exact, rounded = (llama_cpp.perplexity(dtype, "text.txt", 256) for dtype in ("float32", "q8_0"))
    record_property("perplexities", (exact, rounded))
    assert abs(rounded / exact - 1) < 0.01


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"activation_function": "relu"}, 'gpt2 has no activation_function="relu"'),
        (
            {"architecture": "gpt_neo", "attention_types": ["local"], "local_attention_radius": 4},
            "attention_types",
        ),
        (LLAMA | {"ngram_embeddings": [31]}, "ngram_embeddings"),
        (LLAMA | {"rotary_scaling": YARN | {"beta_fast": 8}}, "rotary_scaling"),
        (
            {
                "architecture": "gemma3",
                "n_layer": 2,
                "attention_types": ["global", "local"],
                "local_attention_radius": 4,
            },
            "attention_types",
        ),
        ({"mlm_training": True, "mlm_mask_id": 3}, "mlm_training"),
    ],
)
def test_what_llama_cpp_cannot_compute_is_refused_by_name(settings, named):
    with pytest.raises(InputError, match=named):
        Estimator(small(**settings)).export("out", "gguf")
    assert not Path("out").exists()


def test_a_tokenizer_with_another_rule_is_refused():
    save_byte_level((r"\w+|\W",), False)
    with pytest.raises(InputError, match="no rule that splits by"):
        Estimator(small(tokenizer="tokenizer.json", n_vocab=None)).export("out", "gguf")


def test_a_bucket_gets_the_same_file_and_only_gguf_is_quantized():
    estimator = Estimator(small(n_embd=48))
    for folder in "out", "ram://gguf/out":
        estimator.export(folder, "gguf", dtype="q8_0")
    assert files.read_bytes("ram://gguf/out/model.gguf") == Path("out/model.gguf").read_bytes()
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader("out/model.gguf").tensors}
    assert [types[f"{name}.weight"] for name in ("blk.0.ffn_down", "blk.0.ffn_up", "position_embd")] == [
        "Q8_0",
        "F16",
        "F32",
    ]
    with pytest.raises(InputError, match="only the format gguf has q8_0"):
        estimator.export("other", dtype="q8_0")
