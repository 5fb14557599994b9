"""An export's README.md, which the Hugging Face hub shows as its model card. It names no local path."""

import hashlib
import json
import math
import os
import re

from gpt_mesh import files, hub
from gpt_mesh.checkpoint import origins
from gpt_mesh.config.declare import show
from gpt_mesh.console import note
from gpt_mesh.errors import RunError
from gpt_mesh.export.weights import Exported
from gpt_mesh.model import parameters_of

NAME = "README.md"
_SIGNATURE = re.compile(rb"(?s)(.*)<!-- gpt-mesh model card, version 1: (\w+) -->\n")
_LIBRARIES = {"hf": "transformers", "peft": "peft", "gguf": "gguf", "saved_model": "tensorflow"}
_SHAPE = ("architecture", "n_layer", "n_embd", "n_head", "n_kv_head", "n_inner", "n_vocab", "n_positions")
_TRAINING = (
    "objective",
    "n_ctx",
    "train_batch_size",
    "train_steps",
    "opt_name",
    "lr",
    "lr_decay",
    "warmup_steps",
    "weight_decay",
    "precision",
    "seed",
    "lora_rank",
    "lora_alpha",
)


def write(model: Exported, folder: str, format: str) -> None:
    """A README stays, unless it is a card that nobody has edited."""
    path, text = (
        files.join(folder, NAME),
        _text(model, format, os.path.basename(os.path.abspath(folder))).encode(),
    )
    try:
        if files.exists(path):
            signed = files.is_file(path) and _SIGNATURE.fullmatch(files.read_at(path, 0, 1 << 16))
            if not signed or signed[2].decode() != _digest(signed[1]):
                note(f"{path} is yours, so it stays, and there is no new model card.")
                return
        files.write_bytes(path, text + f"<!-- gpt-mesh model card, version 1: {_digest(text)} -->\n".encode())
    except OSError as error:
        raise RunError(
            f"{path}: could not be written ({error.strerror or error}). The model is there."
        ) from None


def _text(model: Exported, format: str, title: str) -> str:
    lineage, progress = origins.lineage(model.origins), model.progress
    published = [x.removeprefix(hub.PREFIX).partition("@")[0] for x in lineage if x.startswith(hub.PREFIX)]
    front = {"library_name": _LIBRARIES[format], "tags": ["gpt-mesh"]}
    front |= {"pipeline_tag": "text-generation" if model.settings.is_causal else "fill-mask"}
    front |= {"base_model": published[0]} if published else {}
    base = f"[{published[0]}](https://huggingface.co/{published[0]})" if published else None
    count = sum(math.prod(parameter.shape) for parameter in parameters_of(model.settings).values())
    facts = {"Base": base or ("A local model" if lineage else "None"), "Parameters": f"{count:,}"}
    if progress.data_tokens:
        facts["Training data"] = f"{progress.data_tokens:,} tokens"
    if progress.step:
        facts["Trained for"] = f"{progress.step:,} steps, or {progress.tokens:,} tokens with padding"
    latest = progress.evaluations[-1] if progress.evaluations else None
    if latest := (progress.step, progress.eval_loss) if progress.eval_loss is not None else latest:
        before = progress.eval_loss_before
        facts["Held-out loss"] = f"{latest[1]:.4f} at step {latest[0]:,}" + (
            f"; {before:.4f} before" if before else ""
        )
    values = {key: model.settings.structure()[key] for key in _SHAPE}
    values |= {key: model.resolved.get(key) for key in _TRAINING if progress.step}
    lines = [
        "---",
        *(f"{key}: {json.dumps(value)}" for key, value in front.items()),
        "---",
        "",
        f"# {title}",
        "",
    ]
    lines += [
        "Exported by gpt-mesh.",
        "",
        "| | |",
        "|---|---|",
        *(f"| {key} | {x} |" for key, x in facts.items()),
    ]
    lines += ["", "| Setting | Value |", "|---|---|"]
    lines += [f"| `{key}` | {show(value)} |" for key, value in values.items() if value is not None]
    return "\n".join(lines) + "\n\n"


def _digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:16]
