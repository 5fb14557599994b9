"""The settings that choose which weights train."""

from dataclasses import dataclass
from typing import Any

from gpt_mesh.config import limits
from gpt_mesh.config.declare import list_of, of_kind, one_of, setting
from gpt_mesh.errors import InputError

_QKV = ("attention/query", "attention/key", "attention/value")
_PROJECTIONS = (
    *_QKV,
    *(f"attention/{x}" for x in ("output", "gate", "decay", "strength")),
    *(f"{mlp}/{x}" for mlp in ("mlp", "macaron") for x in ("in", "gate", "out")),
)
# The projections that each name stands for: ours, and the modules of transformers, as peft names them.
TARGETS = {
    **{name: (name,) for name in _PROJECTIONS},
    **{f"{letter}_proj": (name,) for letter, name in zip("qkv", _QKV, strict=True)},
    **dict.fromkeys(["c_attn", "query_key_value", "qkv_proj"], _QKV),
    **dict.fromkeys(["o_proj", "out_proj", "dense"], ("attention/output",)),
    **dict.fromkeys(["up_proj", "c_fc", "dense_h_to_4h"], ("mlp/in",)),
    **dict.fromkeys(["down_proj", "dense_4h_to_h"], ("mlp/out",)),
    "gate_proj": ("mlp/gate",),
    "gate_up_proj": ("mlp/gate", "mlp/in"),
    "c_proj": ("attention/output", "mlp/out"),
    "all-linear": _PROJECTIONS,
}
# For each table that has a row for each token, the parameter that is added to the rows that train.
TOKEN_ROWS = {"token_embedding": "lora_token_embedding", "output/weight": "output/lora_weight"}


def _names(key: str, value: Any) -> tuple[str, ...] | None:
    """From a list, or from names with commas between them."""
    items = value if isinstance(value, list | tuple) else of_kind(key, value, str).split(",")
    return tuple(of_kind(key, item, str).strip() for item in items) or None


def _targets(key: str, value: Any) -> tuple[str, ...]:
    if not (names := _names(key, value)):
        raise InputError(f"{key}: is empty. Name a projection, or remove the key to adapt them all.")
    return tuple(one_of(key, name, tuple(TARGETS)) for name in names)


def _token_ids(key: str, value: Any) -> tuple[int, ...]:
    return tuple(sorted(set(list_of(int)(key, value))))


def _bits(key: str, value: Any) -> int:
    if (bits := of_kind(key, value, int)) not in (8, 4):
        raise InputError(
            f"{key}: must be 8 or 4, not {bits}. Without it, they are held in the run's precision."
        )
    return bits


@dataclass(frozen=True)
class TuningSettings:
    lora_rank: int | None = setting(
        None, "Train LoRA adapters of this rank, and freeze all other weights.", least=1, most=limits.WIDTH
    )
    lora_alpha: float | None = setting(
        None, "Adapters are scaled by this over the rank; when absent, twice the rank.", least=0
    )
    lora_targets: tuple[str, ...] | None = setting(
        None,
        "The projections to adapt, such as `q_proj,v_proj`; when absent, all in the layers.",
        parse=_targets,
    )
    lora_token_ids: tuple[int, ...] | None = setting(
        None,
        "Tokens whose rows of the embedding and the head train beside the adapters; when absent, the new ones.",
        parse=_token_ids,
    )
    freeze: tuple[str, ...] | None = setting(
        None, "Patterns of the parameters that do not train, such as `*embedding,layer_0/*`.", parse=_names
    )
    frozen_bits: int | None = setting(
        None, "With LoRA, hold the layers' frozen matrices in 8 or 4 bits.", parse=_bits
    )

    @property
    def lora_scale(self) -> float:
        return 2.0 if self.lora_alpha is None or not self.lora_rank else self.lora_alpha / self.lora_rank

    def __post_init__(self) -> None:
        for key in "lora_alpha", "lora_targets", "lora_token_ids", "frozen_bits":
            if getattr(self, key) is not None and not self.lora_rank:
                raise InputError(
                    f"{key}: has no effect without adapters. Set lora_rank too, such as lora_rank=8."
                )
