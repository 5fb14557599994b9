"""On a CPU, a real model's operations between two writes to the cache are one kernel, or its whole loop is."""

import numpy as np
import pytest
from model.variants import VARIANTS
from reference import Reference
from support import TWO_BY_TWO, perturbed, small, weights_of

from gpt_mesh import Estimator
from gpt_mesh.host import runtime
from gpt_mesh.ops.fusion import Fusion

LLAMA = {"architecture": "llama", "n_kv_head": 2, "scan_layers": True}
RARE = ["neo_macaron_scalenorm_untied", "neo_axial_rezero_none", "shared_glu_macaron_scalenorm"]
PROMPTS = [[5, 6, 7], [8], [9, 10, 11, 12]]


@pytest.fixture
def traced(compiled_kernels, monkeypatch):
    """The fusions that have been traced."""
    seen, call = [], Fusion.__call__
    monkeypatch.setattr("gpt_mesh.mesh.traces._traces", {})
    monkeypatch.setattr(runtime, "last_level_cache", lambda: 0)
    monkeypatch.setattr(Fusion, "__call__", lambda self, *slices: seen.append(self) or call(self, *slices))
    return seen


def assert_scores_are_pytorchs(prompts=PROMPTS, tolerance=1e-4, **settings):
    estimator = perturbed(Estimator(small(**{"n_layer": 2} | settings)), std=0.3)
    reference = Reference(estimator.config, weights_of(estimator))
    results = estimator.predict(prompts, max_new_tokens=8, seed=1, logprobs=True)
    for prompt, result in zip(prompts, results, strict=True):
        ids = result["ids"]
        expected = reference.logits([prompt + ids])[0, len(prompt) - 1 :].detach().log_softmax(-1)
        assert ids
        np.testing.assert_allclose(result["logprobs"], expected[range(len(ids)), ids], atol=tolerance)


@pytest.mark.parametrize(
    "settings",
    [
        LLAMA,
        VARIANTS["local_and_memory_keys"],
        VARIANTS["llama"] | TWO_BY_TWO,
        LLAMA | {"device_count": 4, "mesh_shape": "x:2,y:2", "layout": "layers:x,embd:y"},
        *(pytest.param(VARIANTS[name], marks=pytest.mark.long) for name in RARE),
    ],
    ids=["loop", "local", "2x2", "stages", *RARE],
)
def test_fused_layers_give_pytorchs_log_probabilities(traced, settings):
    assert_scores_are_pytorchs(**settings)
    assert traced


def test_models_that_differ_in_one_constant_do_not_share_a_kernel(traced):
    for change in {}, {"rotary_base": 20}, {"norm_epsilon": 0.5}, {"scale_attention": False}:
        assert_scores_are_pytorchs(PROMPTS[:1], **LLAMA, **change)


def test_more_layers_need_no_more_kernels(traced):
    assert_scores_are_pytorchs(PROMPTS[:1], n_layer=2, scan_layers=False)
    count = len(traced)
    assert_scores_are_pytorchs(PROMPTS[:1], n_layer=4, scan_layers=False)
    assert len(traced) == count > 0


def test_bfloat16_is_fused_too_and_stays_near_float32(traced, monkeypatch):
    monkeypatch.setattr(runtime, "has_amx", lambda: False)
    assert_scores_are_pytorchs(tolerance=0.25, precision="bfloat16", **LLAMA)
    assert traced


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_loop_that_is_compiled_whole_gives_pytorchs_log_probabilities(wholes, name):
    assert_scores_are_pytorchs(PROMPTS[:1], **VARIANTS[name], scan_layers=True)
    assert wholes == [True]


@pytest.mark.parametrize("rows", [1, 3])
def test_bfloat16_is_compiled_whole_and_stays_near_float32(wholes, rows):
    assert_scores_are_pytorchs(PROMPTS[:rows], tolerance=0.25, precision="bfloat16", **LLAMA)
    assert wholes == [True]


def test_a_text_goes_on_unchanged_when_its_layers_outgrow_the_processors_cache(wholes, monkeypatch):
    estimator = perturbed(Estimator(small(**LLAMA, n_layer=2, n_ctx=2048)), std=0.3)
    monkeypatch.setattr("gpt_mesh.sampling.engine._AHEAD", 32)
    weights = sum(x.nbytes for name, x in weights_of(estimator).items() if name.startswith("layer_0/"))
    per_token = 2 * 4 * estimator.config.model.kv_heads * estimator.config.model.features_per_head
    monkeypatch.setattr(runtime, "last_level_cache", lambda: 2 * (weights + 64 * per_token))
    options = {"max_new_tokens": 90, "seed": 1, "top_k": 9, "top_p": 0.9, "repetition_penalty": 1.2}
    (result,) = estimator.predict(PROMPTS[:1], **options)
    assert wholes[0] and not wholes[-1]
    (beside_others, *_) = estimator.predict(PROMPTS, **options)
    assert result["ids"] == beside_others["ids"] and len(result["ids"]) == 90
