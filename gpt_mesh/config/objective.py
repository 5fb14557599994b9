"""The settings that say what a model learns to predict, and by which loss."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gpt_mesh.config.declare import list_of, setting
from gpt_mesh.config.post_training import PostTrainingSettings
from gpt_mesh.errors import InputError

# These give stored weights their meaning, but a new run may teach old weights another.
MASKED_MODEL = ("mlm_training", "mlm_mask_id", "mlm_cls_token_id")
OBJECTIVES = ("next_token", "masked", "entmax", "preference", "reward", "distill")
# The keys by which gpt-neo chose one. They stay in a config beside `objective`, since both may be true at once.
FLAGS = {"mlm_training": "masked", "entmax_loss": "entmax"}
# What a record of the data can be. Of the last two, each is a prompt that several replies share.
EXAMPLES, PREFERENCES, PROMPTS = "examples", "pairs", "prompts"
_OWN_KEYS = {
    "preference": ("preference_loss", "preference_beta"),
    "reward": ("reward", "rollouts", "rollout_tokens", "rollout_temperature", "kl_weight"),
    "distill": ("teacher", "distill_beta", "distill_temperature"),
}
_DROPOUTS = ("embed_dropout", "attn_dropout", "res_dropout")


@dataclass(frozen=True)
class Declaration:
    """What an objective asks of a batch, and what it reports."""

    token_columns: tuple[str, ...] = ()  # float32 [rows, n_ctx], beside `ids` and `weights`.
    row_columns: tuple[str, ...] = ()  # float32 [rows].
    normalizer: str = "tokens"  # What counts alike in the mean: "tokens", by their weights, or "rows".
    metrics: tuple[str, ...] = ()
    maxima: tuple[str, ...] = ()  # Those of the metrics that are a batch's largest value, and not its mean.
    headline: str | None = None  # The held-out figure that a run ends with, if the loss says little.
    records: str = EXAMPLES
    replies: int = 1  # The rows that one record may need.
    reply_tokens: int = 0  # The room that a record needs beyond its own tokens.
    companion: str | None = None  # The key that names a frozen model, which runs beside the one that trains.
    rate: float = 1.0  # Its learning rate, against that of supervised tuning.

    @property
    def has_groups(self) -> bool:
        """Whether a step's records are packed into as few rows as they need, where replies share their prompt."""
        return self.records != EXAMPLES

    @property
    def columns(self) -> tuple[str, ...]:
        return (*self.token_columns, *self.row_columns)

    def shapes(self, n_ctx: int) -> dict[str, tuple[int, ...]]:
        """Of one row's columns."""
        per_token = dict.fromkeys(["weights", *self.token_columns], (n_ctx,))
        return {"ids": (n_ctx + 1,), **per_token, **dict.fromkeys(self.row_columns, ())}

    def refuse_columns(self, what: str) -> None:
        for name in () if self.has_groups else self.columns:
            raise InputError(
                f'{what}: cannot give the objective its column "{name}". Use rows from an input_fn.'
            )


@dataclass(frozen=True)
class ObjectiveSettings(PostTrainingSettings):
    """A part of `ModelSettings`."""

    objective: str | None = setting(
        None,
        "`next_token`, `masked`, `entmax`, `preference`, `reward`, `distill`, or a plug-in's; when absent, it "
        "follows from the data and the other keys.",
    )
    mlm_training: bool = setting(False, "gpt-neo's spelling of `objective=masked`.", structural=True)
    mlm_mask_id: int | None = setting(
        None, "The id that hides a token, for `objective=masked`.", least=0, structural=True
    )
    mlm_cls_token_id: int | None = setting(
        None, "An id that a masked model reads before each sequence.", least=0, structural=True
    )
    mlm_mask_prob: float = setting(
        0.15, "The share of tokens that are chosen to be predicted.", least=0, most=1
    )
    mlm_same_token_prob: float = setting(
        0.1, "The share of chosen tokens that stay as they are.", least=0, most=1
    )
    mlm_random_token_prob: float = setting(
        0.0, "The share of chosen tokens that become a random token.", least=0, most=1
    )
    mlm_mask_ignore_ids: tuple[int, ...] | None = setting(
        None, "Ids that are never chosen, and never put in.", parse=list_of(int)
    )
    entmax_loss: bool = setting(
        False, "gpt-neo's spelling of `objective=entmax`; it also goes with `masked`."
    )

    @property
    def objective_name(self) -> str:
        implied = FLAGS | {"reward": "reward", "teacher": "distill"}
        return self.objective or next(
            (name for key, name in implied.items() if getattr(self, key)), "next_token"
        )

    @property
    def is_left_to_data(self) -> bool:
        return self.objective is None and self.objective_name == "next_token"

    @property
    def declaration(self) -> Declaration:
        """That of a built-in objective. It is here, and not in `objectives/`, since data is read before TensorFlow."""
        if self.objective_name == "preference":
            return Declaration(
                token_columns=("pair", "factor"),
                metrics=("reward_accuracy", "reward_margin"),
                headline="reward_accuracy",
                records=PREFERENCES,
                companion=None if self.preference_loss == "simpo" else "reference",
                rate=0.1,
            )
        if self.objective_name == "reward":
            return Declaration(
                token_columns=("advantage", "drawn"),
                metrics=("sampler_gap", *["kl"] * bool(self.kl_weight)),
                maxima=("sampler_gap",),
                headline="reward",
                records=PROMPTS,
                replies=self.rollouts,
                reply_tokens=self.rollout_tokens - 1,
                companion="reference" if self.kl_weight else None,
                rate=0.2,
            )
        if self.objective_name == "distill":
            return Declaration(metrics=("cross_entropy",), companion="teacher")
        return Declaration()

    def refuse_idle(self, given: Mapping[str, Any]) -> None:
        """For training. A stored run may be evaluated by another objective than its own."""
        name, declared = self.objective_name, self.declaration
        idle = [key for owner, keys in _OWN_KEYS.items() if owner != name for key in keys]
        idle += ["reference"] * (declared.companion != "reference") + [*_DROPOUTS] * declared.has_groups
        for key in filter(given.get, idle):
            how = {
                "preference": f" with preference_loss={self.preference_loss}",
                "reward": " without kl_weight",
            }
            detail = how.get(name, "") * (key == "reference")
            raise InputError(f"{key}: has no effect on the objective {name}{detail}. Drop one of them.")

    @property
    def is_causal(self) -> bool:
        return not self.mlm_training

    @property
    def unpredicted_ids(self) -> list[int]:
        """Those that a masked model is never asked for."""
        ids = {self.mlm_mask_id, self.mlm_cls_token_id, *(self.mlm_mask_ignore_ids or ())}
        return sorted(id_ for id_ in ids if id_ is not None)

    def require_causal(self, what: str, fix: str) -> None:
        if self.mlm_training:
            raise InputError(
                f"{what}: needs a model that predicts the next token, and this one fills masks (mlm_training). {fix}"
            )

    def check_masking(self, n_vocab: int | None, n_ctx: int) -> None:
        if not self.mlm_training:
            return
        if self.mlm_mask_id is None:
            raise InputError(
                "mlm_mask_id: mlm_training needs it. Set it to an id that the data does not use."
            )
        if self.mlm_mask_id == self.mlm_cls_token_id:
            raise InputError(
                f"mlm_cls_token_id: {self.mlm_mask_id} is mlm_mask_id too. Give each its own id."
            )
        if self.mlm_cls_token_id is not None and n_ctx < 2:
            raise InputError("mlm_cls_token_id: fills all of n_ctx 1. Raise n_ctx.")
        if not self.mlm_mask_prob:
            raise InputError("mlm_mask_prob: at 0 there is nothing to predict. Raise it; 0.15 is usual.")
        if self.mlm_same_token_prob + self.mlm_random_token_prob > 1:
            raise InputError("mlm_same_token_prob and mlm_random_token_prob add up to over 1. Lower one.")
        ids = {"mlm_mask_id": self.mlm_mask_id, "mlm_cls_token_id": self.mlm_cls_token_id}
        for key, id_ in ids.items():
            if n_vocab and id_ is not None and id_ >= n_vocab:
                needed = 1 + max(self.mlm_mask_id, self.mlm_cls_token_id or 0)
                raise InputError(f"{key}: {id_} is not a token; n_vocab is {n_vocab}. Set n_vocab={needed}.")
        for id_ in self.mlm_mask_ignore_ids or ():
            if id_ < 0 or (n_vocab and id_ >= n_vocab):
                raise InputError(f"mlm_mask_ignore_ids: {id_} is not a token of this model. Remove it.")


def with_flags(values: dict[str, Any]) -> dict[str, Any]:
    """Spells out gpt-neo's keys where `objective` is given."""
    if (name := values.get("objective")) is None:
        return values
    flags = {flag: name == own for flag, own in FLAGS.items()}
    for flag, value in flags.items():
        if values.get(flag) not in (None, value) and (name, flag) != ("masked", "entmax_loss"):
            raise InputError(f"objective={name} and {flag} ask for different objectives. Keep one.")
    return values | {flag: value for flag, value in flags.items() if values.get(flag) is None}


def replaced_by(overrides: Mapping[str, Any], values: Mapping[str, Any]) -> list[str]:
    """The keys of `values` that give way, since the overrides choose the objective in the other spelling."""
    if "objective" in overrides:
        return list(FLAGS)
    return ["objective"] * bool(overrides.keys() & FLAGS.keys() and values.get("objective") in OBJECTIVES)


def idle_keys(given: Mapping[str, Any]) -> list[str]:
    """The keys of masking in a causal model's config. Stored configs carry them, so any value must pass."""
    masking = [key for key in given if key.startswith("mlm_") and key != "mlm_training"]
    return [] if given.get("mlm_training") else masking


def idle_note(given: Mapping[str, Any]) -> str | None:
    """Names the keys that the objective does not read. gpt-neo took them, so they are no error."""
    lines = []
    if masking := [key for key in idle_keys(given) if given[key] is not None]:
        lines.append(f"{', '.join(masking)}: no effect without mlm_training=true.")
    if given.get("entmax_loss") and given.get("z_loss"):
        lines.append("z_loss: no effect with entmax_loss, which has no softmax.")
    return " ".join(lines) or None
