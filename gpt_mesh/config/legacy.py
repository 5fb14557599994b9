"""gpt-neo's spellings, translated at the edge. Nothing behind this file knows them."""

from collections.abc import Mapping
from typing import Any

from gpt_mesh.config.declare import show
from gpt_mesh.errors import InputError

# gpt-neo computed these at start-up and overwrote whatever a config said, so they never were settings.
_DERIVED = frozenset(
    {"dataset_configs", "num_cores", "use_tpu", "gpu_ids", "causal", "mode", "num_microbatches"}
)
_ONLY_VALUE = {"model": "GPT", "entmax_loss": False, "mlm_training": False}


def translate(values: Mapping[str, Any]) -> dict[str, Any]:
    translated = {key: value for key, value in values.items() if key not in _DERIVED}
    for key, supported in _ONLY_VALUE.items():
        value = translated.pop(key, None)
        if value is not None and value != supported:
            raise InputError(
                f"{key}: {show(value)} is not supported. Remove it, or set it to {show(supported)}."
            )
    if "activation_fn" in translated:
        translated["activation_function"] = translated.pop("activation_fn")
    return translated
