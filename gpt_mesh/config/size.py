"""Refusing a model that is far too large from its settings alone, since planning for it would take minutes."""

from gpt_mesh.config import limits
from gpt_mesh.config.model import ModelSettings
from gpt_mesh.errors import InputError


def least_parameters(model: ModelSettings) -> int:
    """Those of the embedding and of the layers' large matrices."""
    attention = 2 * (model.n_head + model.kv_heads) * model.features_per_head
    dense, experts = 2 * model.inner_size, 2 * model.expert_size * model.experts.moe_num_experts
    mixtures = set(model.moe_layers or ())
    layers = [
        attention * (kind != "none") + (experts if index in mixtures else dense)
        for index, kind in enumerate(model.layer_kinds)
    ]
    return model.n_embd * (
        (model.n_vocab or 0) + (max(layers, default=0) if model.share_parameters else sum(layers))
    )


def check_limit(model: ModelSettings) -> None:
    if least_parameters(model) > limits.PARAMETERS:
        raise InputError(
            f"{_described(model)}, over the limit of {limits.PARAMETERS:.1e}. Lower the model's sizes."
        )


def check_memory(model: ModelSettings, memory: float, can_quantize: bool) -> None:
    """Refuses weights that all devices together could not hold in the fewest bits, so that no layout would help."""
    bits = 4 if can_quantize else 16
    if (needed := bits / 8 * least_parameters(model)) > memory:
        raise InputError(
            f"{_described(model)}. That does not fit: in {bits} bits they alone take {needed / 2**30:,.1f} GiB, "
            f"and the devices have {memory / 2**30:,.1f} GiB in all. Use a smaller model, or more or larger devices; "
            "`gpt-mesh plan --hardware` tries others."
        )


def _described(model: ModelSettings) -> str:
    sizes = f"n_layer {model.n_layer} and n_embd {model.n_embd}"
    return f"The model, with {sizes}, has at least {least_parameters(model):.1e} parameters"
