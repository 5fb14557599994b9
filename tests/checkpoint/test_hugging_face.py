"""Tiny random models that transformers wrote, against transformers itself."""

import copy
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from support import TWO_BY_TWO, metrics_of, random_ids, random_input_fn, small, weights_of

from gpt_mesh import Estimator, InputError, files
from gpt_mesh.checkpoint import lookup
from gpt_mesh.tokenizer import load_tokenizer

COMMON = {"vocab_size": 257, "max_position_embeddings": 16, "hidden_size": 32, "num_hidden_layers": 2}
COMMON |= {"num_attention_heads": 4, "bos_token_id": 256, "eos_token_id": 256}
LLAMA = {"intermediate_size": 128, "num_key_value_heads": 2}
NEO = {"attention_types": [[["global", "local"], 1]], "window_size": 5, "num_layers": 2}
ORIGINAL = {"original_max_position_embeddings": 8}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 0.1, "high_freq_factor": 1.0, **ORIGINAL}
YARN = {"rope_type": "yarn", "factor": 2.0, **ORIGINAL}
GEMMA = LLAMA | {"head_dim": 16, "query_pre_attn_scalar": 6, "sliding_window": 5, "pad_token_id": None}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 5.0, 9.0]}
DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
FAMILIES = {
    "gpt2": ("gpt2", {}),
    "gpt_neo": ("gpt_neo", NEO),
    "llama": ("llama", LLAMA | {"rope_theta": 500.0, "tie_word_embeddings": True}),
    "gpt2-untied": ("gpt2", {"tie_word_embeddings": False, "activation_function": "gelu", "n_inner": 48}),
    "gpt_neo-untied": ("gpt_neo", NEO | {"tie_word_embeddings": False}),
    "llama-biased": ("llama", LLAMA | {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", LLAMA | {"sliding_window": 5}),
    "qwen3": ("qwen3", LLAMA | {"head_dim": 16}),
    "llama3": ("llama", LLAMA | {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}}),
    "qwen2": (
        "qwen2",
        LLAMA
        | {"rope_scaling": YARN, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    ),
    "gpt_neox": ("gpt_neox", {"intermediate_size": 128, "rotary_pct": 0.5}),
    "gpt_neox-serial": (
        "gpt_neox",
        {
            "intermediate_size": 128,
            "use_parallel_residual": False,
            "tie_word_embeddings": True,
            "rope_scaling": YARN,
        },
    ),
    # Caps as low as these change a tiny model's results.
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}),
    "gemma3": (
        "gemma3_text",
        GEMMA | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "mixtral": ("mixtral", LLAMA | {"num_local_experts": 4, "sliding_window": 5}),
    "qwen3_moe": (
        "qwen3_moe",
        LLAMA
        | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "mlp_only_layers": [0]},
    ),
    "smollm3": ("smollm3", LLAMA | {"no_rope_layer_interval": 2, "pad_token_id": None}),
    "phi3": (
        "phi3",
        LLAMA
        | {"rope_scaling": LONGROPE, "partial_rotary_factor": 0.75, "pad_token_id": None}
        | {"max_position_embeddings": 64, "original_max_position_embeddings": 16},
    ),
    "olmo2": ("olmo2", LLAMA | {"pad_token_id": None}),
    "qwen3_5": ("qwen3_5_text", LLAMA | DELTA | {"head_dim": 16, "full_attention_interval": 2}),
}
IDS = random_ids(4, 16)


def saved(family="gpt2", dtype=torch.float32, config=(), **saving):
    """Writes the folder `theirs`, and returns its model in float32."""
    kind, values = FAMILIES[family]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **copy.deepcopy(COMMON | values | dict(config)))
    )
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained("theirs", **saving)
    load_tokenizer("bytes").save("theirs")
    return transformers.AutoModelForCausalLM.from_pretrained("theirs", dtype=torch.float32)


def logits_of(model, ids=IDS):
    return model(torch.tensor(ids).long()).logits.detach().numpy()


def edit_config(**changes):
    path = Path("theirs/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(change):
    path = "theirs/model.safetensors"
    safetensors.torch.save_file(change(safetensors.torch.load(Path(path).read_bytes())), path)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_imported_model_gives_the_logits_of_transformers_and_exports_to_the_same_bits(family):
    expected, estimator = logits_of(saved(family)), Estimator.load("theirs")
    np.testing.assert_allclose(estimator.logits(IDS), expected, atol=1e-4)
    estimator.export("back")
    before, after = (safetensors.torch.load_file(f"{name}/model.safetensors") for name in ("theirs", "back"))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    np.testing.assert_array_equal(
        logits_of(transformers.AutoModelForCausalLM.from_pretrained("back")), expected
    )


@pytest.mark.parametrize("family", ["gpt2", "gpt_neo", "llama"])
def test_a_sharded_model_loads_onto_a_mesh_and_writes_the_greedy_text_of_transformers(family):
    model = saved(family, max_shard_size="40KB")
    assert len(list(Path("theirs").glob("*.safetensors"))) > 2
    estimator = Estimator.load("theirs", **TWO_BY_TWO, shard_state="all")
    np.testing.assert_allclose(estimator.logits(IDS), logits_of(model), atol=1e-4)
    expected = model.generate(torch.tensor([list(b"To")]), max_new_tokens=14, do_sample=False)[0, 2:].tolist()
    assert estimator.predict("To", temperature=0, max_new_tokens=14)[0]["ids"] == expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights_load_exactly_and_export_in_their_own_type(dtype):
    model = saved("llama", dtype)
    Estimator.load("theirs").export("back")
    before, after = (safetensors.torch.load_file(f"{name}/model.safetensors") for name in ("theirs", "back"))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    np.testing.assert_allclose(Estimator.load("back").logits(IDS), logits_of(model), atol=1e-4)


def test_old_files_without_the_prefix_and_with_masks_load_also_from_a_bucket():
    expected = logits_of(saved())
    edit_tensors(
        lambda tensors: (
            {name.removeprefix("transformer."): x for name, x in tensors.items()}
            | {"h.0.attn.bias": torch.ones(1, 1, 16, 16).bool(), "h.0.attn.masked_bias": torch.tensor(-1e4)}
        )
    )
    files.make_dirs("ram://imported")
    for path in Path("theirs").iterdir():
        files.write_bytes(f"ram://imported/{path.name}", path.read_bytes())
    np.testing.assert_allclose(Estimator.load("ram://imported").logits(IDS), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "embedding"), [("llama", "model.embed_tokens"), ("gpt_neo", "transformer.wte")]
)
def test_a_head_that_differs_from_the_embedding_is_kept_though_the_config_ties_them(
    family, embedding, capsys
):
    saved(family)
    edit_tensors(lambda tensors: tensors | {"lm_head.weight": tensors[f"{embedding}.weight"].clone()})
    assert not Estimator.load("theirs").config.no_weight_tie
    edit_tensors(lambda tensors: tensors | {"lm_head.weight": tensors["lm_head.weight"].flip(0)})
    expected = logits_of(transformers.AutoModelForCausalLM.from_pretrained("theirs"))
    estimator = Estimator.load("theirs")
    assert "Both are kept" in capsys.readouterr().err
    np.testing.assert_allclose(estimator.logits(IDS), expected, atol=1e-4)
    estimator.export("back")
    np.testing.assert_array_equal(
        logits_of(transformers.AutoModelForCausalLM.from_pretrained("back")), expected
    )


@pytest.mark.parametrize("tokenizer", ["tokenizer.json", "vocab.json"])
def test_a_sharded_model_that_is_wholly_cached_loads_offline(tokenizer):
    model = saved("llama", max_shard_size="40KB")
    if tokenizer == "vocab.json":
        tokenizers.Tokenizer.from_file("theirs/tokenizer.json").model.save("theirs")
        Path("theirs/tokenizer.json").unlink()
    cached, commit = Path("hub/models--some--model"), "0" * 40
    shutil.copytree("theirs", cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    program = """
from gpt_mesh.inputs import Inputs
inputs = Inputs.stored("hf:some/model", None, {})
print([inputs.source.read("final_norm/gain", (32,), (slice(0, 32),)).tolist(), inputs.data.tokenizer.encode("To")])
"""
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": "hub"}
    output = subprocess.check_output([sys.executable, "-c", program], env=offline)
    assert json.loads(output) == [model.model.norm.weight.tolist(), list(b"To")]


def test_a_prompt_starts_with_what_the_tokenizer_of_an_imported_model_puts_first():
    model = saved("llama")
    backend = tokenizers.Tokenizer.from_file("theirs/tokenizer.json")
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 256)]
    )
    backend.save("theirs/tokenizer.json")
    expected = model.generate(torch.tensor([[256, *b"To"]]), max_new_tokens=8, do_sample=False)[
        0, 3:
    ].tolist()
    assert Estimator.load("theirs").predict("To", temperature=0, max_new_tokens=8)[0]["ids"] == expected


def test_init_from_takes_the_shape_and_the_weights_and_trains_as_pytorch_does():
    model = saved("llama")
    ids = torch.tensor(random_ids(512, 9)[:4]).long()
    optimizer, expected = torch.optim.AdamW(model.parameters(), 1e-3, (0.9, 0.95), weight_decay=0), []
    for _ in range(3):
        loss = torch.nn.functional.cross_entropy(model(ids[:, :-1]).logits.transpose(1, 2), ids[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    config = small(init_from="theirs", n_layer=7, n_ctx=8, lr=1e-3, weight_decay=0, overfit_batch=True)
    config = config.replace(lr_decay="none", warmup_steps=0, gradient_clipping=None)
    Estimator(config).train(random_input_fn, max_steps=2)
    Path("theirs").rename("gone")  # Once the run has a checkpoint, that wins.
    estimator = Estimator(config).train(random_input_fn)
    np.testing.assert_allclose(metrics_of(estimator, "loss"), expected, atol=1e-4)
    assert (estimator.config.n_layer, len(weights_of(estimator))) == (2, len(list(model.parameters())))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (
            {"rope_parameters": None, "rope_scaling": {"rope_type": "dynamic", "factor": 8.0}},
            "rope_scaling.*dynamic",
        ),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4}}, "rope_parameters.*yarn"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "relu2"}, "hidden_act"),
        ({"model_type": "gemma"}, "model_type.*gemma.*llama"),
        ({"hidden_size": "wide"}, "config.json: hidden_size"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "holds the tensor model.layers.1"),
        ({"intermediate_size": 64}, r"up_proj.weight has shape \[128, 32\]"),
    ],
)
def test_a_model_with_a_feature_that_we_lack_or_a_wrong_config_is_refused_by_name(change, named):
    saved("llama")
    edit_config(**change)
    with pytest.raises(InputError, match=named):
        Estimator.load("theirs").logits(IDS)


def test_weights_that_cannot_be_used_are_refused_with_the_fix():
    saved(max_shard_size="40KB")
    shard = sorted(Path("theirs").glob("*.safetensors"))[1]
    whole = shard.read_bytes()
    for content, message in [
        (whole[:-1], "cut short"),
        (b"", "cut short"),
        (whole[:8] + b"?" + whole[9:], "damaged header"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ]:
        shard.write_bytes(content)
        with pytest.raises(InputError, match=f"{shard.name}.*{message}"):
            lookup.open_model("theirs")
    shard.unlink()
    with pytest.raises(InputError, match=f"lacks {shard.name}"):
        lookup.open_model("theirs")
    Path("theirs/model.safetensors.index.json").rename("theirs/pytorch_model.bin")
    with pytest.raises(InputError, match=r"pickles.*save_pretrained"):
        lookup.open_model("theirs")


def test_quantized_tensors_are_refused():
    saved()
    edit_tensors(lambda tensors: {name: x.to(torch.int8) for name, x in tensors.items()})
    with pytest.raises(InputError, match="stored as I8"):
        lookup.open_model("theirs")


def test_gpt2_on_the_hub_is_read_without_pytorch_or_tensorflow():
    program = """
import json, sys
from gpt_mesh.inputs import Inputs
inputs = Inputs.stored("hf:openai-community/gpt2", None, {})
region = slice(5, 7), slice(2, 3), slice(0, 4)
keys = inputs.source.read("layer_3/attention/key/weight", (768, 12, 64), region)
heavy = [name for name in ("torch", "tensorflow") if name in sys.modules]
path = inputs.source.tensors["transformer.wte.weight"].path
print(json.dumps([keys.ravel().tolist(), inputs.data.tokenizer.encode("Hello world"), heavy, path]))
"""
    keys, ids, heavy, path = json.loads(subprocess.check_output([sys.executable, "-c", program]))
    with safetensors.safe_open(path, "np") as file:
        assert keys == file.get_tensor("h.3.attn.c_attn.weight")[5:7, 896:900].ravel().tolist()
    assert (ids, heavy) == ([15496, 995], [])
