"""The families beyond GPT-2 and Llama in every form that a model runs in, against transformers."""

import copy
import json
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from checkpoint.test_hugging_face import COMMON, FAMILIES, IDS, edit_config, logits_of, saved
from support import (
    TWO_BY_TWO,
    gradients_of,
    perturbed,
    random_ids,
    random_input_fn,
    relative_error,
    small,
    trained,
)

from gpt_mesh import Config, Estimator, InputError, hub
from gpt_mesh.checkpoint import hugging_face, lookup
from gpt_mesh.checkpoint.hugging_face.config import config_of, settings_of
from gpt_mesh.export.weights import reader_of
from gpt_mesh.mesh import jit
from gpt_mesh.mesh.shim import tf
from gpt_mesh.model import parameters_of
from gpt_mesh.model.rotary import rotation
from gpt_mesh.ops.attention import cudnn
from gpt_mesh.ops.attention.blockwise import AttentionOptions

RECENT = ["mixtral", "qwen3_moe", "smollm3", "phi3", "olmo2", "qwen3_5"]
NEW = ["llama3", "qwen2", "gpt_neox", "gemma2", "gemma3", *RECENT]
LAYOUTS = {
    "heads": TWO_BY_TWO,
    "width": {**TWO_BY_TWO, "layout": "embd:x,features_per_head:y,vocab:y", "shard_state": "all"},
    "length": {**TWO_BY_TWO, "layout": "sequence:x,memory_length:y", "recompute_grad": True},
}


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def assert_same_step(estimator, model):
    """transformers' gradients are saved as if they were weights, and read back under our names."""
    ids, model = random_ids(estimator.config.batch_size, 17), copy.deepcopy(model)
    targets = torch.tensor(ids[:, 1:]).long()
    logits = model(torch.tensor(ids[:, :-1]).long()).logits
    expected = torch.nn.functional.cross_entropy(logits.transpose(1, 2), targets)
    expected.backward()
    for parameter in model.parameters():
        parameter.data = parameter.grad
    model.save_pretrained("gradients")
    read, (loss, gradients) = reader_of(lookup.open_model("gradients")), gradients_of(estimator, ids)
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    for name, gradient in gradients.items():
        # A key's bias has no gradient, and a fast decay hardly any, so theirs are mostly rounding.
        expected = read(name, gradient.shape)
        assert relative_error(gradient, expected) < 1e-4 or np.abs(gradient - expected).max() < 1e-7, name


def assert_same_text(estimator, model):
    """With a penalty, since an untrained model would otherwise repeat one token."""
    options = {"max_new_tokens": 12, "repetition_penalty": 1.5}
    expected = model.generate(torch.tensor([list(b"To")]), do_sample=False, **options)[0, 2:].tolist()
    assert estimator.predict("To", temperature=0, **options)[0]["ids"] == [x for x in expected if x != 256]


def assert_same_scores(estimator, model):
    """Each row ends in its likeliest token, so that some targets are."""
    logits = logits_of(model)
    np.testing.assert_allclose(estimator.logits(IDS), logits, atol=1e-4)
    ids = np.concatenate([IDS, logits[:, -1:].argmax(-1)], 1)
    scores = estimator.model.scorer.score_ends(ids.tolist(), [IDS.shape[1]] * len(ids))
    _, losses, correct = zip(*sorted(scores, key=lambda score: score[0]), strict=True)
    logs = torch.tensor(logits).log_softmax(-1).numpy()
    np.testing.assert_allclose(losses, -np.take_along_axis(logs, ids[:, 1:, None], -1)[..., 0], atol=1e-4)
    np.testing.assert_array_equal(correct, logits.argmax(-1) == ids[:, 1:])


@pytest.mark.parametrize("family", NEW)
def test_a_family_gives_the_logits_of_transformers_on_a_mesh(family):
    expected = logits_of(saved(family))
    np.testing.assert_allclose(Estimator.load("theirs", **TWO_BY_TWO).logits(IDS), expected, atol=1e-4)


@pytest.mark.parametrize(
    "family",
    [
        "gpt_neox",
        "gemma2",
        "qwen3_moe",
        "olmo2",
        "qwen3_5",
        *map(long, ["llama3", "qwen2", "gemma3", "mixtral", "smollm3", "phi3"]),
    ],
)
def test_a_family_has_the_gradients_and_the_text_of_transformers(family):
    model, estimator = saved(family), Estimator.load("theirs")
    assert_same_step(estimator, model)
    assert_same_text(estimator, model)


def test_capped_logits_are_scored_and_drawn_from():
    model = saved("gemma2")
    assert_same_scores(Estimator.load("theirs"), model)
    # Under this cap all tokens are about as likely. Without it, so low a temperature would be greedy.
    edit_config(final_logit_softcapping=0.001)
    estimator = Estimator.load("theirs")
    draws = [estimator.predict("To", temperature=0.01, max_new_tokens=1, seed=seed) for seed in range(12)]
    assert len({str(draw[0]["ids"]) for draw in draws}) > 8


@pytest.mark.long
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", ["qwen2", "gpt_neox", "gemma2", "gemma3", *RECENT])
def test_a_family_trains_scores_and_samples_in_a_loop_on_any_layout(family, layout, compiled_kernels):
    model = saved(family, config={"num_hidden_layers": 4, "layer_types": None, "mlp_only_layers": []})
    estimator = Estimator.load("theirs", **LAYOUTS[layout], scan_layers=True)
    assert any(variable.sharding.layers for variable in estimator.model.placed.weights.values())
    assert_same_scores(estimator, model)
    assert_same_step(estimator, model)
    assert_same_text(estimator, model)


@pytest.mark.long
@pytest.mark.parametrize("family", ["gemma3", *RECENT])
def test_a_family_follows_transformers_in_a_cpus_compiled_loop_and_in_a_gpus(family, wholes, as_gpus):
    model = saved(family, config={"num_hidden_layers": 8, "layer_types": None, "mlp_only_layers": []})
    assert_same_text(Estimator.load("theirs", scan_layers=True, predict_batch_size=1), model)
    assert wholes == [True]
    as_gpus()
    assert_same_step(Estimator.load("theirs", scan_layers=True), model)


@pytest.mark.parametrize("family", ["gemma2", *map(long, ["qwen2", "gpt_neox", "gemma3", *RECENT])])
def test_a_gpus_step_has_the_gradients_of_transformers(family, as_gpus):
    model = saved(family)
    as_gpus()
    assert_same_step(Estimator.load("theirs"), model)


@pytest.mark.long
@pytest.mark.parametrize("devices", ["gpus", "tpu"])
@pytest.mark.parametrize("family", ["qwen2", "gpt_neox", "gemma2", "gemma3", *RECENT])
def test_a_family_follows_transformers_on_a_mesh_of_accelerators(family, devices, as_gpus):
    model = saved(family)
    if devices == "gpus":
        as_gpus()
    estimator = Estimator.load("theirs", **TWO_BY_TWO, device="xla-cpu")
    assert_same_step(estimator, model)
    assert_same_scores(estimator, model)
    assert_same_text(estimator, model)


def test_longrope_has_its_frequencies_for_long_texts_where_n_ctx_needs_them():
    model, ids = saved("phi3"), random_ids(2, 40)
    np.testing.assert_allclose(
        Estimator.load("theirs", n_ctx=40).logits(ids), logits_of(model, ids), atol=1e-4
    )
    assert Estimator.load("theirs").config.context == 16
    with pytest.raises(InputError, match=r"predict_n_ctx: past 16.*Raise n_ctx"):
        Estimator.load("theirs", predict_n_ctx=40)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_the_text_part_of_a_model_that_sees_images_is_read_and_exported(family, capsys):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= (
        {"image_size": 32} if family == "gemma3" else {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
    )
    text = copy.deepcopy(COMMON | FAMILIES[family][1])
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained("theirs")
    estimator = Estimator.load("theirs", tokenizer="bytes")
    assert "only its language model" in capsys.readouterr().err
    np.testing.assert_allclose(estimator.logits(IDS), logits_of(model), atol=1e-4)
    estimator.export("back")
    back = transformers.AutoModelForCausalLM.from_pretrained("back")
    np.testing.assert_allclose(logits_of(back), logits_of(model), atol=1e-5)


@pytest.mark.parametrize("family", ["phi3", "qwen3_5", "mixtral"])
def test_adapters_on_joined_projections_go_to_peft_and_back(family):
    saved(family)
    estimator = Estimator(small(init_from="theirs", lora_rank=2)).train(random_input_fn)
    estimator.export("adapter", "peft")
    expected = estimator.logits(IDS)
    np.testing.assert_allclose(
        logits_of(peft.AutoPeftModelForCausalLM.from_pretrained("adapter")), expected, atol=1e-4
    )
    np.testing.assert_allclose(Estimator.load("adapter").logits(IDS), expected, atol=1e-4)


def test_a_type_that_we_lack_is_refused_before_its_weights_are_asked_for(monkeypatch):
    asked = []
    Path("config.json").write_text(json.dumps({"model_type": "mamba"}))
    monkeypatch.setattr(hub, "download", lambda repository, name: asked.append(name) or "config.json")
    with pytest.raises(InputError, match=r'model_type: "mamba" is not supported.*qwen3_5'):
        hugging_face.open_model("hf:some/model")
    assert asked == ["config.json"]


def test_capped_scores_do_not_go_to_cudnn():
    with jit.targeting(jit.JitMode.WHOLE, jit.Gpu(frozenset({9}))):
        usable = [
            cudnn.usable(
                AttentionOptions(0.125, None, 0.0, True, cap), (2, 4, 1, 128, 64), tf.bfloat16, False
            )
            for cap in (None, 50.0)
        ]
    assert usable == [True, False]


@pytest.mark.parametrize(
    "scaling",
    [
        {"type": "linear", "factor": 8},
        {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        | {"original_max_position_embeddings": 8192},
        {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768},
        {"rope_type": "yarn", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "beta_fast": 16, "beta_slow": 2, "truncate": False},
        {"rope_type": "yarn", "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 0.7},
        {"rope_type": "yarn", "factor": 2.0, "attention_factor": 1.5},
    ],
)
def test_scaled_frequencies_are_those_of_transformers_also_after_export(scaling):
    stored = {
        "model_type": "llama",
        "rope_theta": 5e5,
        "max_position_embeddings": 131072,
        "rope_scaling": scaling,
    }
    model = Config(settings_of(stored)).model
    ours = rotation(model, "global")
    for values in stored, config_of(model):
        config = transformers.AutoConfig.for_model(**copy.deepcopy(values))
        theirs = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config)
        np.testing.assert_allclose(ours.frequencies, theirs.inv_freq, rtol=1e-5)
        assert ours.amplitude == pytest.approx(theirs.attention_scaling)


@pytest.mark.parametrize(
    ("kind", "older"),
    [
        *((kind, {}) for kind in ("qwen2", "gpt_neox", "gemma2", "gemma3_text", "gemma3", *RECENT)),
        (
            "gpt_neox",
            {"rotary_pct": 0.5, "rotary_emb_base": 500, "rope_scaling": {"type": "linear", "factor": 2.0}},
        ),
        ("qwen2", {"use_sliding_window": False, "sliding_window": 9, "max_window_layers": 3}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 3}),
        ("gemma3_text", {"sliding_window_pattern": 3, "rope_local_base_freq": 50.0, "rope_theta": 700.0}),
        ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    ],
)
def test_absent_keys_and_older_spellings_mean_what_they_do_in_transformers(kind, older):
    spelled_out = transformers.AutoConfig.for_model(kind, **copy.deepcopy(older)).to_json_string(False)
    ours, theirs = (
        Config(settings_of(x)).model for x in ({"model_type": kind} | older, json.loads(spelled_out))
    )
    assert ours.structure() == theirs.structure()
    assert Config(settings_of(config_of(ours))).model.structure() == ours.structure()


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "rope_scaling.rope_type.*dynamic"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2, "alpha": 1}}, "rope_scaling.*alpha"),
        ("llama3", {"rope_scaling": {"type": "linear", "factor": 2}}, "hides rope_parameters"),
        ("gpt_neox", {"attention_bias": False}, "attention_bias"),
        ("gpt_neox", {"rope_parameters": {"partial_rotary_factor": 0.4}}, "rotary_fraction.*even"),
        (
            "qwen2",
            {"use_sliding_window": False, "layer_types": ["sliding_attention"] * 2},
            "use_sliding_window",
        ),
        ("gemma2", {"layer_types": ["chunked_attention"] * 2}, "layer_types.*chunked"),
        ("gemma2", {"query_pre_attn_scalar": None}, "query_pre_attn_scalar"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"rope_scaling": {"type": "yarn", "factor": 2}}, "rope_scaling.*rope_type"),
        ("mixtral", {"router_jitter_noise": 0.1}, "router_jitter_noise"),
        ("smollm3", {"num_hidden_layers": 3, "no_rope_layers": [1, 0, 0]}, "no_rope_layers.*even"),
        ("qwen3_5", {"linear_value_head_dim": 16}, "linear_value_head_dim"),
        ("phi3", {"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling.*linear"),
    ],
)
def test_a_config_whose_arithmetic_we_lack_is_refused_by_name(family, change, named):
    kind, values = FAMILIES[family]
    with pytest.raises(InputError, match=named):
        settings_of({"model_type": kind} | COMMON | values | change)


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"rotary_scaling": "yarn"}, "rotary_scaling: must be an object"),
        ({"rotary_scaling": {"rope_type": "yarn"}}, "rotary_scaling: must be an object.*factor"),
        (
            {"rotary_scaling": {"rope_type": "linear", "factor": 0}},
            "rotary_scaling.factor: must be at least 1",
        ),
        ({"rotary_scaling": {"rope_type": "llama3", "factor": 2, "low_freq_factor": 9}}, "high_freq_factor"),
        ({"rotary_scaling": {"rope_type": "yarn", "factor": 2}, "rotary_base": 1}, "rotary_base above 1"),
        ({"rotary_scaling": {"rope_type": "yarn", "factor": 2}, "rotary_emb": False}, "only with rotary_emb"),
        ({"query_pre_attn_scalar": 9, "scale_attention": False}, "only with scale_attention"),
        ({"rotary_fraction": 0.1}, "rotary_fraction.*at least 2"),
        ({"rotary_scaling": {"rope_type": "longrope", "factor": 2}}, "short_factor: must list 4"),
        ({"delta_heads": 2}, "delta_heads: acts only"),
        ({"attention_types": "delta", "delta_value_heads": 6}, "multiple of delta_heads"),
        (
            {"attention_types": "delta", "mlm_training": True, "mlm_mask_id": 1},
            "delta: needs a model that predicts",
        ),
        ({"moe_layers": "all", "moe_params": {"moe_top_k": 17}}, "at most moe_num_experts"),
        ({"moe_layers": "all", "moe_params": {"moe_top_k": 1}}, "moe_normalize"),
    ],
)
def test_a_setting_that_cannot_act_is_refused(values, named):
    with pytest.raises(InputError, match=named):
        small(architecture="llama", **values)


@pytest.mark.parametrize("architecture", ["qwen2", "gpt_neox", "gemma2", "gemma3", *RECENT])
def test_an_architecture_has_the_defaults_and_the_parameters_of_its_class(architecture):
    model = small(architecture=architecture, n_layer=7).model
    stored = config_of(model)
    assert stored["model_type"].startswith(architecture)
    config = transformers.AutoConfig.for_model(**stored, pad_token_id=None)
    theirs = transformers.AutoModelForCausalLM.from_config(config)
    assert sum(np.prod(x.shape) for x in parameters_of(model).values()) == theirs.num_parameters()
    usual = transformers.AutoConfig.for_model(stored["model_type"], num_hidden_layers=7)
    for key in "layer_types", "rope_parameters", "rms_norm_eps", "final_logit_softcapping", "sliding_window":
        assert getattr(theirs.config, key, None) == getattr(usual, key, None)


@pytest.mark.long
@pytest.mark.parametrize("architecture", ["qwen2", "gpt_neox", "gemma2", "gemma3"])
def test_an_architecture_trained_here_exports_in_both_formats(architecture):
    scaling = {"rope_type": "yarn", "factor": 4}
    values = {"n_layer": 2, "attention_types": ["global"], "rotary_scaling": scaling, "precision": "bfloat16"}
    path = trained(architecture=architecture, **values).config.model_path
    estimator = perturbed(Estimator.load(path, precision="float32"))
    estimator.export("out")
    estimator.export("served", "saved_model")
    expected = logits_of(transformers.AutoModelForCausalLM.from_pretrained("out"))
    np.testing.assert_allclose(estimator.logits(IDS), expected, atol=1e-4)
    served = tf.saved_model.load("served")
    np.testing.assert_allclose(served.logits(IDS), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"architecture": "gemma3", "attention_softcap": 50}, "attention_softcap"),
        ({"architecture": "llama", "logit_softcap": 30}, "logit_softcap"),
        ({"architecture": "qwen2", "rotary_fraction": 0.5}, "rotary_fraction"),
        ({"architecture": "gpt_neox", "n_kv_head": 2}, "n_kv_head"),
    ],
)
def test_a_mix_of_families_that_no_class_computes_is_not_exported(values, reason):
    with pytest.raises(InputError, match=f"no Hugging Face form.*{reason}"):
        Estimator(small(**values)).export("out")
    assert not Path("out").exists()
