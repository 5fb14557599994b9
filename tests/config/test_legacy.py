import pytest

from gpt_mesh import Config, InputError

SHAPE = {"n_layer": 4, "n_head": 4, "n_embd": 32, "n_ctx": 16, "n_vocab": 50257}


def test_a_config_with_all_that_gpt_neo_derived_is_the_same_config():
    derived = {
        "model": "GPT",
        "input_fn": "generic_text",
        "no_dataset": True,
        "datasets": [],
        "dataset_configs": {"pile": {"path": "x"}},
        "padding_id": 50257,
        "eos_id": 50256,
        "mlm_training": False,
        "mlm_mask_id": 3,
        "entmax_loss": None,
        "causal": True,
        "num_cores": 256,
        "auto_layout": False,
        "auto_layout_and_mesh_shape": False,
        "use_tpu": True,
        "gpu_ids": ["device:GPU:0"],
        "predict": False,
        "export": False,
        "sampling_use_entmax": False,
        "slow_sampling": False,
    }
    assert dict(Config(SHAPE | derived)) == dict(Config(SHAPE))


def test_keys_of_masking_may_hold_anything_until_mlm_training_is_set():
    assert dict(Config(SHAPE | {"mlm_mask_id": "<mask id>", "mlm_mask_prob": 15})) == dict(Config(SHAPE))
    assert Config(SHAPE | {"mlm_mask_id": 3}).replace(mlm_training=True).mlm_mask_id == 3


def test_null_is_a_keys_default_except_that_it_turns_clipping_off():
    keys = ["moe_layers", "rezero", "weight_decay", "precision", "lr_decay", "activation_fn", "eval_tasks"]
    assert dict(Config(SHAPE | dict.fromkeys(keys))) == dict(Config(SHAPE))
    assert Config({"gradient_clipping": None}).gradient_clipping is None


def test_both_spellings_of_the_activation_count_and_an_override_wins():
    assert Config({"activation_function": "mish"}).activation_function == "mish"
    config = Config({"activation_function": "gelu", "activation_fn": "selu"})
    assert config.activation_function == "selu"
    assert config.replace(activation_function="relu").activation_function == "relu"


def test_files_that_are_not_shuffled_are_read_in_order():
    assert not Config({"shuffle_input_filenames": False}).shuffle


def test_predict_steps_samples_at_each_checkpoint():
    assert Config({"predict_steps": 1, "steps_per_checkpoint": 70}).steps_per_sample == 70
    assert Config({"predict_steps": 0}).steps_per_sample == 0


def test_gpt_neos_layout_for_experts_is_legal():
    experts = {"moe_layers": [2], "moe_params": {"moe_dropout_rate": 0.0}, "mesh_shape": "x:4,y:2"}
    config = Config(SHAPE | experts | {"layout": "batch:x,heads:y,intermediate_expanded:y,experts:y"})
    assert config.moe_params.moe_num_experts == 16


def test_a_flat_list_of_attention_types_repeats_and_a_counted_one_must_match():
    config = Config(SHAPE | {"attention_types": ["global", "local"]})
    assert config.replace(n_layer=3).attention_types == ("global", "local", "global")
    assert config.replace(n_layer=1).attention_types == ("global",)
    for counted in [[["global", "local"], 1]], ["global", "local"] * 3:
        with pytest.raises(InputError, match=r"attention_types: describes \d layers, but n_layer is 4"):
            config.replace(attention_types=counted)


@pytest.mark.parametrize(
    ("values", "name"),
    [
        ({"model": "BERT"}, "model"),
        ({"input_fn": "mine"}, "input_fn"),
        ({"lambada_tokens_path": "lambada.json"}, "lambada_tokens_path"),
        ({"activation_fn": "snake"}, "activation_function"),
        ({"attention_types": [[["conv"], 4]]}, "attention_types"),
        ({"moe_params": {"moe_dropout_rate": 0.1}}, "moe_params.moe_dropout_rate"),
        ({"moe_params": {"moe_gating": "switch"}}, "moe_params.moe_gating"),
        ({"moe_params": {"moe_capacity_factor_train": 1.25}}, "moe_params.moe_capacity_factor_train"),
    ],
)
def test_a_value_that_is_not_supported_is_refused_by_name(values, name):
    with pytest.raises(InputError, match=f"^{name}: .* is not supported"):
        Config(SHAPE | values)
