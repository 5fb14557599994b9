"""The learning rate at each step."""

import math

from gpt_mesh.config import OptimizerSettings


def learning_rate(settings: OptimizerSettings, train_steps: int, done: int) -> float:
    """The rate of the update that follows `done` finished steps."""
    end = train_steps if settings.lr_decay_end is None else settings.lr_decay_end
    progress = min(1.0, done / end) if end else 1.0
    remaining = {
        "none": 1.0,
        "linear": 1.0 - progress,
        "cosine": 0.5 * (1.0 + math.cos(math.pi * progress)),
        "wsd": min(1.0, (1.0 - progress) / max(settings.lr_decay_fraction, 1e-12)),
    }[settings.lr_decay]
    rate = settings.lr * (1.0 - (1.0 - settings.lr_final_fraction) * (1.0 - remaining))
    # gpt-neo's optimizers take their first step at a rate of zero.
    warmed = done if settings.opt_name in ("adam", "adafactor") else done + 1
    return rate * min(1.0, warmed / settings.warmup_steps) if settings.warmup_steps else rate
