"""gpt-neo's spellings, translated at the edge. Nothing behind this file knows them."""

from collections.abc import Mapping
from typing import Any

from gpt_mesh.config.declare import show
from gpt_mesh.config.objective import with_flags
from gpt_mesh.errors import InputError

# gpt-neo computed these from its flags and dataset configs, over whatever a config said, so they never were settings.
DERIVED = (
    "auto_layout",
    "auto_layout_and_mesh_shape",
    "batch_size",
    "causal",
    "dataset_configs",
    "dataset_ids",
    "eos_id",
    "eval_task",
    "export",
    "gpu_ids",
    "mode",
    "num_cores",
    "num_microbatches",
    "padding_id",
    "predict",
    "sampling_use_entmax",
    "slow_sampling",
    "use_tpu",
)
# The values that ask for what happens anyway: one reader serves both input_fns, and only training needs a dataset.
ACCEPTED: dict[str, tuple] = {
    "model": ("GPT", "GPT2"),
    "input_fn": ("sequential_input", "generic_text"),
    "no_dataset": (False, True),
    "lambada_tokens_path": (),
}
_ACCEPTED_FOR_EXPERTS: dict[str, tuple] = {
    "moe_dropout_rate": (0,),
    "moe_gating": ("top_2",),
    "moe_second_policy_train": ("all",),
    "moe_second_policy_eval": ("all",),
    "moe_use_second_place_loss": (False,),
    "moe_use_experts_attention": (False,),
    "moe_capacity_factor_train": (),
    "moe_capacity_factor_eval": (),
    "moe_min_expert_capacity": (),
    "moe_group_size": (),
}
RENAMED = {"activation_fn": "activation_function", "shuffle_input_filenames": "shuffle"}


def translate(values: Mapping[str, Any]) -> dict[str, Any]:
    translated = _without({key: value for key, value in values.items() if key not in DERIVED}, ACCEPTED, "")
    if isinstance(translated.get("moe_params"), Mapping):
        translated["moe_params"] = _without(translated["moe_params"], _ACCEPTED_FOR_EXPERTS, "moe_params.")
    for old, new in RENAMED.items():
        if (value := translated.pop(old, None)) is not None:
            translated[new] = value
    if isinstance(translated.get("datasets"), list) and not translated["datasets"]:
        del translated["datasets"]
    return with_flags(translated)


def _without(values: Mapping[str, Any], accepted: Mapping[str, tuple], prefix: str) -> dict[str, Any]:
    for key, supported in accepted.items():
        if values.get(key) not in (None, *supported):
            other = f", or set it to {show(supported[0])}" if supported else ""
            raise InputError(f"{prefix}{key}: {show(values[key])} is not supported. Remove it{other}.")
    return {key: value for key, value in values.items() if key not in accepted}
