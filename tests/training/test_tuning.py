"""LoRA and `freeze`, against peft and plain PyTorch."""

import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from model.variants import with_reference
from support import (
    DROPOUT,
    TWO_BY_TWO,
    assert_same_bits,
    command,
    gradients_of,
    metrics_of,
    random_ids,
    random_input_fn,
    relative_error,
    small,
    trained,
    weights_of,
)

from gpt_mesh import Estimator, InputError
from gpt_mesh.mesh.shim import tf

IDS = random_ids(4, 17)
BASES = {
    "llama": (
        transformers.LlamaConfig(
            vocab_size=257,
            hidden_size=32,
            intermediate_size=48,
            num_hidden_layers=1,
            num_attention_heads=4,
            num_key_value_heads=2,
            max_position_embeddings=16,
            initializer_range=0.1,
        ),
        "all-linear",
    ),
    "gpt2": (
        transformers.GPT2Config(
            vocab_size=257,
            n_embd=32,
            n_layer=1,
            n_head=4,
            n_positions=16,
            initializer_range=0.1,
            bos_token_id=0,
            eos_token_id=0,
        ),
        ["c_attn", "c_fc"],
    ),
}


def saved_adapter(family, **options):
    """A random model in base/, and in adapter/ an adapter for it that already does something."""
    torch.manual_seed(0)
    config, targets = BASES[family]
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("base")
    options = {"r": 4, "lora_alpha": 6, "target_modules": targets, "init_lora_weights": False} | options
    model = peft.get_peft_model(load("base"), peft.LoraConfig(fan_in_fan_out=family == "gpt2", **options))
    model.save_pretrained("adapter")
    return model.eval()


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def logits_of(model):
    return model(torch.tensor(IDS[:, :-1]).long()).logits


def assert_same_logits(estimator, *models):
    ours = estimator.logits(IDS[:, :-1])
    for model in models:
        np.testing.assert_allclose(ours, logits_of(model).detach(), atol=1e-4)


def test_five_steps_give_pefts_losses_and_both_exports_give_our_logits():
    model = saved_adapter("llama")
    optimizer = torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], 0.01, (0.9, 0.95), weight_decay=0.1
    )
    expected = []
    for _ in range(5):
        loss = torch.nn.functional.cross_entropy(
            logits_of(model).flatten(0, 1), torch.tensor(IDS[:, 1:]).long().flatten()
        )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    config = small(
        architecture="llama",
        init_from="adapter",
        lora_rank=4,
        lora_alpha=6,
        train_steps=5,
        gradient_clipping=None,
    )
    run = Estimator(config).train(lambda _: tf.data.Dataset.from_tensor_slices(IDS).repeat())
    np.testing.assert_allclose(metrics_of(run, "loss"), expected, atol=1e-4)
    assert expected[-1] < expected[0] - 0.1
    run.export("lora", "peft")
    Estimator.load(config.model_path).export("merged")
    assert_same_logits(run, peft.AutoPeftModelForCausalLM.from_pretrained("lora"), load("merged"))


def test_an_adapter_on_joined_projections_is_imported_exported_and_merged_into_a_new_run():
    model = saved_adapter("gpt2", use_rslora=True, rank_pattern={"c_fc": 2}, alpha_pattern={"c_attn": 3})
    estimator = Estimator.load("adapter")
    estimator.export("lora", "peft")
    assert_same_logits(estimator, model, peft.PeftModel.from_pretrained(load("base"), "lora").eval())
    assert_same_logits(Estimator(small(init_from="adapter")), model)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"use_dora": True}, "use_dora"), ({"target_modules": ["embed_tokens"]}, "embed_tokens")],
)
def test_an_adapter_that_is_not_plain_lora_is_refused_by_name(options, cause):
    saved_adapter("llama", **options)
    with pytest.raises(InputError, match=f"{cause}.*merge_and_unload"):
        Estimator.load("adapter")


def test_an_adapter_whose_start_may_have_changed_its_base_is_refused():
    saved_adapter("llama")
    path = Path("adapter/adapter_config.json")
    for start in "astra", "pissa_niter_4", "one_of_next_year":
        path.write_text(json.dumps(json.loads(path.read_text()) | {"init_lora_weights": start}))
        with pytest.raises(InputError, match=f"init_lora_weights is.*{start}"):
            Estimator.load("adapter")


def test_what_is_not_frozen_has_pytorchs_gradient_and_the_rest_has_no_state():
    freeze = "*_embedding,layer_0,layer_?/mlp/in/weight"
    estimator, reference = with_reference(n_layer=3, freeze=freeze, scan_layers=True)
    loss, gradients = gradients_of(estimator, IDS)
    assert loss == pytest.approx(reference.backward(IDS, None, None), rel=1e-5)
    expected = {
        name: x
        for name, x in reference.gradients().items()
        if not ("embedding" in name or "layer_0" in name or "mlp/in/weight" in name)
    }
    assert relative_error(gradients, expected) < 1e-5


def test_adapters_on_a_mesh_in_a_loop_give_the_numbers_of_one_device(one_device):
    numbers = {**DROPOUT, "n_layer": 2, "lora_rank": 2}
    one_device.check(
        numbers, {**TWO_BY_TWO, "shard_state": "all", "scan_layers": True, "recompute_grad": True}
    )


@pytest.mark.parametrize("precision", ["bfloat16", pytest.param("float16", marks=pytest.mark.long)])
def test_frozen_weights_are_held_in_sixteen_bits_and_stored_once(precision):
    keys = {
        "lora_rank": 2,
        "lora_targets": "q_proj,mlp/out",
        "precision": precision,
        "steps_per_checkpoint": 1,
    }
    config = small(**keys, model_path="run")
    first = Estimator(config).train(random_input_fn, max_steps=2)
    weights = first.model.placed.weights
    assert weights["token_embedding"].slices[0].dtype.name == precision
    assert {name.rpartition("/")[0] for name in first.run.state.variables.keys() - weights.keys()} == {
        f"layer_0/{projection}/lora_{letter}"
        for projection in ("attention/query", "mlp/out")
        for letter in "ab"
    }
    before = weights_of(first)
    shutil.copytree("run", "copy")
    resumed = Estimator(config.replace(model_path="copy")).train(random_input_fn)
    assert_same_bits(resumed, first.train(random_input_fn))
    assert {name for name, x in weights_of(resumed).items() if not np.array_equal(x, before[name])} == {
        name for name in before if "lora" in name
    }
    stored = list(Path("run").glob("checkpoint-*/frozen.data-*"))
    assert len(stored) == 3 and len({path.stat().st_ino for path in stored}) == 1
    assert json.loads(Path("run/checkpoint-00000003/checkpoint.json").read_text())["version"] == 3
    with pytest.raises(InputError, match="other LoRA keys"):
        Estimator(config.replace(lora_alpha=1, train_steps=4)).train(random_input_fn)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lora_alpha": 8}, "lora_alpha: .*lora_rank"),
        ({"lora_rank": 2, "lora_targets": ["q_prj"]}, 'Did you mean "q_proj"'),
        ({"lora_rank": 2, "lora_targets": "gate_proj"}, "has no gate_proj"),
        ({"freeze": "token_embeding"}, 'Did you mean "token_embedding"'),
        ({"freeze": "*"}, "nothing would train"),
    ],
)
def test_keys_that_cannot_be_honoured_are_errors(keys, message):
    with pytest.raises(InputError, match=message):
        trained(**keys)


def test_an_export_takes_a_dtype_and_needs_adapters_for_peft(one_device, capsys):
    folder = one_device.run().config.model_path
    assert command(capsys, "export", folder, "--output-dir", "half", "--dtype", "bfloat16")[0] == 0
    assert load("half").dtype == torch.bfloat16
    status, _, err = command(capsys, "export", folder, "--output-dir", "none", "--format", "peft")
    assert status == 2 and "has none" in err and not Path("none").exists()


def test_the_plan_counts_no_gradient_or_state_for_frozen_weights(capsys):
    arguments = "plan", "gpt2_small", "--hardware", "h100", "--json"
    full, lora = (
        json.loads(command(capsys, *arguments, "n_layer=1", *keys)[1]) for keys in ([], ["lora_rank=8"])
    )
    adapters = 8 * (4 * 2 * 768 + 2 * 5 * 768)
    assert lora["parameters"] == full["parameters"] + adapters and lora["bytes_optimizer"] == 8 * adapters
    assert lora["bytes_weights"] == pytest.approx(full["bytes_weights"] / 2, rel=0.01)
