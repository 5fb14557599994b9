"""The settings of preferences, rewards and distillation."""

from dataclasses import dataclass
from typing import Any

from gpt_mesh.config.declare import of_kind, setting, show
from gpt_mesh.errors import InputError

REWARDS = ("exact", "number")
MODELS = ("reference", "teacher")  # The keys that name another model.


def _rewards(key: str, value: Any) -> tuple[tuple[str, float], ...]:
    """Names with commas between them, or a list of names and of [name, weight]."""
    items = (
        value.split(",")
        if isinstance(value, str)
        else list(value.items())
        if isinstance(value, dict)
        else value
    )
    pairs = [(x, 1) if isinstance(x, str) else x for x in items] if isinstance(items, list | tuple) else []
    if not pairs or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise InputError(
            f'{key}: must be a name, or a list such as [["exact", 1], ["mine", 0.2]], not {show(value)}.'
        )
    return tuple((of_kind(key, name, str).strip(), of_kind(key, weight, float)) for name, weight in pairs)


@dataclass(frozen=True)
class PostTrainingSettings:
    """A part of `ModelSettings`."""

    preference_loss: str = setting(
        "sigmoid", "For pairs; `sigmoid` is DPO.", choices=("sigmoid", "ipo", "simpo")
    )
    preference_beta: float = setting(
        0.1, "The higher, the nearer the model stays to its reference.", least=1e-6
    )
    reference: str | None = setting(
        None, "The model to stay near; when absent, the one that the run starts from."
    )
    reward: str | tuple | None = setting(
        None, "Learn from rewards: `exact`, `number`, a plug-in's, or a list with weights.", parse=_rewards
    )
    rollouts: int = setting(8, "Replies that are drawn for each prompt.", least=2, most=4096)
    rollout_tokens: int = setting(256, "The most tokens in such a reply.", least=1)
    rollout_temperature: float = setting(1.0, "The temperature at which they are drawn.", least=0.01)
    kl_weight: float = setting(0.0, "With rewards, the weight of the divergence from `reference`.", least=0)
    teacher: str | None = setting(None, "Learn the probabilities of this model, which has the same tokens.")
    distill_beta: float = setting(0.0, "0 is the forward KL divergence, and 1 the reverse.", least=0, most=1)
    distill_temperature: float = setting(1.0, "Divides the logits of teacher and student.", least=0.01)

    @property
    def rewards(self) -> tuple[tuple[str, float], ...]:
        """Each name with its weight."""
        return _rewards("reward", self.reward or REWARDS[0])
