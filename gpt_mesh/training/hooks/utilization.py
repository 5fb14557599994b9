"""Model FLOPs utilization (Chowdhery et al., 2022): the arithmetic that a model needs, against the hardware's peak."""

import contextlib
import re
from typing import Any

from gpt_mesh.config import ModelSettings
from gpt_mesh.errors import InputError
from gpt_mesh.host.accelerators import tpu_generation
from gpt_mesh.model.variants import VARIANTS
from gpt_mesh.planning.hardware import named_hardware
from gpt_mesh.planning.plan import Plan
from gpt_mesh.training.hooks.observer import Observer


class Utilization(Observer):
    def __init__(self, model: ModelSettings, peak_flops: float) -> None:
        self._seconds_per_token = flops_per_token(model) / peak_flops

    def measure(self, metrics: dict[str, Any]) -> dict[str, Any]:
        return {"mfu": metrics["tokens_per_second"] * self._seconds_per_token}


def flops_per_token(model: ModelSettings) -> int:
    """Six for each multiplication of the forward pass. Recomputation, padding and plug-ins do not count."""
    head, inward = model.features_per_head, 2 if model.mlp_glu else 1
    mlp = (inward + 1) * model.n_embd * model.inner_size
    experts = model.n_embd * (
        model.experts.moe_top_k * (inward + 1) * model.expert_size + model.experts.moe_num_experts
    )
    mlp *= "mlp" in (model.branches or ["mlp"])
    keys = {
        "global": model.n_ctx + model.num_mem_kv,
        "local": min(model.n_ctx, model.local_attention_radius),
        "linear": head,
    }
    gates = model.n_embd * model.n_head * head * VARIANTS[model.architecture].gates_attention
    total = model.n_embd * model.vocab_size
    for index, kind in enumerate(model.layer_kinds):
        total += (experts if index in (model.moe_layers or ()) else mlp) + mlp * model.macaron
        if kind == "delta":
            heads, values, size, _ = model.delta
            total += size * (model.n_embd * (2 * heads + 3 * values) + 3 * values * size)
        elif kind != "none":
            total += gates + 2 * head * (
                model.n_embd * (model.n_head + model.kv_heads) + model.n_head * keys[kind]
            )
    return 6 * total


def peak_of(plan: Plan) -> float | None:
    """The FLOPs a second of all of a run's devices."""
    tflops = plan.config.watching.peak_tflops
    peak = tflops * 1e12 if tflops else known_peak(plan.hardware.name)
    return peak and peak * plan.hardware.count


def known_peak(description: str) -> float | None:
    """One device's 16-bit FLOPs a second, from a description such as `8 x GPU (NVIDIA A100-SXM4-80GB)`."""
    text = description.lower().replace("rtx ", "rtx")
    if "gpu" not in text and "tpu" not in text:
        return None
    # These share a name with a card in the table, and not its rate.
    if re.search(r"h[12]00 (pcie|nvl)|v100-pcie|\b(ti|d|laptop|mig)\b", text):
        return None
    for word in [f"{tpu_generation(text)}-8"] if "tpu" in text else re.findall(r"\b[a-z]+\d+\b", text):
        with contextlib.suppress(InputError):
            return named_hardware(word).flops
    return None
