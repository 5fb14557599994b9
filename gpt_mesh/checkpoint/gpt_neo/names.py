"""What gpt-neo's checkpoints call each of our parameters."""

import re

TRANSPOSED = "output/weight"  # Stored as [embd, vocab].

_OUTSIDE = {
    "token_embedding": "wte",
    "position_embedding": "wpe",
    "axial_embedding_0": "axial_wpe_1",
    "axial_embedding_1": "axial_wpe_2",
    "final_norm/gain": "ln_f/g",
    "final_norm/bias": "ln_f/b",
    "output/weight": "wte_final_linear/conv1d_main/linear_out/kernel",
    "output/bias": "wte_final_linear/conv1d_main/linear_out/bias",
}
_IN_A_LAYER = {
    "attention_norm/gain": "norm_1/g",
    "attention_norm/bias": "norm_1/b",
    "attention/query/weight": "attn/q",
    "attention/key/weight": "attn/k",
    "attention/value/weight": "attn/v",
    "attention/output/weight": "attn/o",
    "attention/output/bias": "attn/compute_output_bias/o_b",
    "attention_gain": "norm_rezero_1/g",
    "mlp_norm/gain": "norm_2/g",
    "mlp_norm/bias": "norm_2/b",
    "mlp_gain": "norm_rezero_2/g",
    **{
        f"{mlp}/{layer}/{part}": f"{its_mlp}/conv1d_main/{its_layer}/{its_part}"
        for mlp, its_mlp in [("mlp", "mlp"), ("macaron", "mlp_macaron")]
        for layer, its_layer in [("in", "c_fc"), ("out", "c_proj")]
        for part, its_part in [("weight", "kernel"), ("bias", "bias")]
    },
}


def stored_name(parameter: str) -> str | None:
    """None for a parameter that no run of gpt-neo could have."""
    if parameter in _OUTSIDE:
        return f"gpt2/{_OUTSIDE[parameter]}"
    match = re.fullmatch(r"layer_(\w+)/(.*)", parameter)
    if not match or match[2] not in _IN_A_LAYER:
        return None
    return f"gpt2/{'' if match[1] == 'shared' else 'h' + match[1]}/{_IN_A_LAYER[match[2]]}"


def is_weight(name: str) -> bool:
    """Whether it is a weight, and not the step or the state of Adam or Adafactor."""
    return name.startswith("gpt2/") and not re.search(r"(/adam_[mv]|_slot_\w+)$", name)


def key_behind(name: str) -> str | None:
    """The config key that decides whether a checkpoint has a tensor of this name."""
    keys = {
        "gpt2//": "share_parameters",
        "axial_wpe": "axial_pos_emb",
        "/wpe": "rotary_emb or axial_pos_emb",
        "final_linear|ln_f": "no_weight_tie",
        "macaron": "macaron",
        "rezero": "rezero",
        "/attn/": "attention_types",
        "/norm_": "scalenorm, rezero or attention_types",
    }
    return next((key for pattern, key in keys.items() if re.search(pattern, name)), None)
