"""LoRA on a model that is held in 8 or 4 bits."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from checkpoint.test_hugging_face import IDS, logits_of, saved
from support import XLA, assert_same_bits, assert_same_run, command, random_input_fn, small

from gpt_mesh import Estimator
from gpt_mesh.ops import quantized
from gpt_mesh.planning.advice import remedy
from gpt_mesh.planning.hardware import named_hardware
from gpt_mesh.planning.machine import Machine
from gpt_mesh.planning.plan import make_plan

# Slices of 16, 12 and 3 inputs cut through blocks, and the last through words too.
SPLIT = {
    "device_count": 8,
    "mesh_shape": "x:2,y:4",
    "layout": "embd:x,intermediate_expanded:y,expert_hidden:y",
}
ROWS = {"device_count": 2, "layout": "batch:x,experts:x", "shard_state": "all", "scan_layers": True}


def tuned(bits=4, **keys):
    return Estimator(small(init_from="theirs", lora_rank=2, frozen_bits=bits, **keys))


def rounded(matrix, bits):
    """Of [outputs, inputs], by the formula in the docs, from the codes and the scales."""
    sizes = torch.tensor(np.abs(matrix).mean(-2, np.float64, keepdims=True)).bfloat16().float().numpy()
    codes, scales = quantized.quantized((matrix / sizes).reshape(-1, np.gcd(32, matrix.shape[-1])), bits)
    codes = codes.astype(np.float32)
    return (np.float32(scales) * (codes * (128 + codes**2) if bits == 4 else codes)).reshape(
        matrix.shape
    ) * sizes


@pytest.mark.parametrize("tails", [3, 100])
def test_four_bits_are_nearer_than_nf4_and_eight_within_a_step(tails):
    matrix = np.random.default_rng(0).standard_t(tails, (64, 512)).astype(np.float32)
    # NF4 (Dettmers et al., 2023): quantiles of the normal distribution, times the largest of a block of 64.
    sides = [torch.special.ndtri(torch.linspace(0.9677083, 0.5, n)).numpy() for n in (9, 8)]
    levels, blocks = np.concatenate([sides[0], -sides[1]]) / sides[0][0], matrix.reshape(-1, 64, 1)
    nf4 = np.abs(blocks - levels * np.abs(blocks).max(1, keepdims=True)).min(-1)
    assert np.square(rounded(matrix, 4) - matrix).mean() < 0.8 * np.square(nf4).mean()
    largest = np.abs(matrix.reshape(-1, 32)).max(1, keepdims=True)
    assert (np.abs(rounded(matrix, 8) - matrix).reshape(-1, 32) <= largest / 60).all()
    assert not any(part.any() for part in quantized.quantized(np.zeros((1, 32), np.float32), 4))


@pytest.mark.parametrize(("family", "bits"), [("llama", 8), ("qwen3_moe", 4)])
def test_the_model_is_transformers_with_rounded_matrices(family, bits):
    model = saved(family, config={"head_dim": 32})
    plain = logits_of(model)
    for name, parameter in model.named_parameters():
        if "_proj" in name:
            for matrix in parameter.data.chunk(1 + ("gate_up" in name), -2):
                matrix[:] = torch.tensor(rounded(matrix.numpy(), bits))
    np.testing.assert_allclose((estimator := tuned(bits)).logits(IDS), logits_of(model), atol=1e-4)
    assert np.abs(logits_of(model) - plain).max() > 1e-3
    held = estimator.model.placed.weights["layer_0/mlp/in/weight"].sharding
    assert held.slice_bytes == 32 * 128 * bits // 8


@pytest.mark.parametrize(
    "placement", [SPLIT, ROWS, XLA | ROWS | {"recompute_grad": True}], ids=["split", "rows", "gpus"]
)
def test_no_layout_changes_the_numbers(placement, as_gpus):
    saved("qwen3_moe", config={"moe_intermediate_size": 12, "num_hidden_layers": 3, "intermediate_size": 48})
    expected = tuned().train(random_input_fn)
    text = expected.predict("To", max_new_tokens=6)
    if "device" in placement:
        as_gpus()
    assert_same_run(actual := tuned(**placement).train(random_input_fn), expected)
    assert actual.predict("To", max_new_tokens=6) == text


def test_a_run_stores_and_exports_its_sources_own_weights_and_needs_the_source_no_longer():
    saved("llama", torch.bfloat16)
    source = safetensors.torch.load(Path("theirs/model.safetensors").read_bytes())
    keys = {
        "lora_targets": "q_proj",
        "precision": "float16",
        "keep_checkpoints": 1,
        "steps_per_checkpoint": 1,
    }
    whole = tuned(**keys).train(random_input_fn)
    first = tuned(**keys).train(random_input_fn, max_steps=1)
    shutil.rmtree("theirs")
    resumed = Estimator(first.config).train(random_input_fn)
    assert_same_bits(resumed, whole)
    for name, estimator in {"live": resumed, "stored": Estimator.load(resumed.config.model_path)}.items():
        estimator.export(name)
        for key, value in safetensors.torch.load_file(f"{name}/model.safetensors").items():
            assert torch.equal(value, source[key].float()) == ("q_proj" not in key), key
    plain = Estimator.load(resumed.config.model_path, frozen_bits=None, precision="float32")
    expected = logits_of(transformers.AutoModelForCausalLM.from_pretrained("stored"))
    np.testing.assert_allclose(plain.logits(IDS), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("keys", "matrices"), [({"lora_rank": 2}, 0), ({"freeze": "*/experts/gate"}, 2), ({}, 3)]
)
def test_frozen_experts_compute_no_gradient_for_their_weights(keys, matrices):
    config = small(architecture="mixtral", **keys)
    training = make_plan(config, Machine(config).hardware).graph
    results = [
        y
        for op in training.graph.needed(training.outputs)
        if op.name.startswith("Experts")
        for y in op.outputs
    ]
    assert sum("experts" in y.shape.dimension_names for y in results) == matrices


def test_a_model_that_fits_only_quantized_is_told_so():
    shape = {
        "architecture": "llama",
        "n_layer": 8,
        "n_embd": 8192,
        "n_head": 64,
        "n_inner": 36864,
        "n_ctx": 128,
    }
    config = small(**shape, init_from="anything", train_batch_size=1, precision="auto")
    assert remedy(make_plan(config, named_hardware("t4"))) == {"lora_rank": 8, "frozen_bits": 8}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["frozen_bits=4"], "Set lora_rank too"),
        (["frozen_bits=2", "lora_rank=2"], "must be 8 or 4"),
        (["frozen_bits=4", "lora_rank=2", "n_layer=1"], "Set init_from"),
    ],
)
def test_bits_that_cannot_act_are_refused(keys, message, capsys):
    status, _, notes = command(capsys, "train", "tiny", *keys)
    assert status == 2 and message in notes
