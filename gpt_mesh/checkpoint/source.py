"""What a stored model of any kind offers."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from gpt_mesh.config import Config, limits
from gpt_mesh.errors import InputError

T = TypeVar("T")


class DamagedError(InputError):
    """Stored files that do not hold what they should."""


def shape_of(stored: Any) -> tuple[int, ...]:
    """A shape from a file. Raises `ValueError` for one whose very product would take long."""
    if len(stored) > limits.TENSOR_RANK or not all(0 <= size < 2**63 for size in stored):
        raise ValueError("a tensor has an impossible shape")
    return tuple(map(int, stored))


def whole_region(shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(0, size) for size in shape)


@dataclass(frozen=True)
class Progress:
    """How far a run has come. With the seed, this is all that resuming needs beside the tensors."""

    step: int = 0
    position: int = 0  # Training sequences consumed, so that the batch size may change.
    tokens: int = 0
    data_fingerprint: str | None = None
    loss_scale: float = 2.0**16  # For float16.
    steps_at_scale: int = 0
    eval_loss: float | None = None  # If this very step was evaluated.
    # Checkpoints of earlier releases lack the rest.
    best_step: int | None = None  # That of the lowest held-out loss so far.
    best_loss: float | None = None
    evals_since_best: int = 0
    evaluations: tuple[tuple[int, float], ...] = ()  # Some steps with their held-out loss, for the plot.
    first_loss: float | None = None  # On the present data. Divergence is judged against it.
    bad_steps: int = 0  # The latest steps in a row whose loss was not finite or far too high.
    held_out_fingerprint: str | None = None  # Of the data on which the best was chosen.
    eval_loss_before: float | None = None  # On that data, before the first step of a run from `init_from`.
    data_tokens: int | None = None  # In one pass over the training data.


@dataclass(kw_only=True)
class Source(abc.ABC):
    path: str
    name: str  # For the default model_path of a run that starts from it.
    settings: dict[str, Any]  # Config keys: at least the model's shape, with n_vocab.
    tokenizer: str | None  # What `load_tokenizer` takes.
    progress: Progress = field(default_factory=Progress)
    defaults: dict[str, Any] = field(default_factory=dict)  # The values that a run had for all other keys.
    plugins: dict[str, str] = field(default_factory=dict)  # The files that its run took code from.

    @property
    def config(self) -> Config:
        return Config(self.settings, self.name, self.defaults)

    def reading(self, use: Callable[["Source"], T]) -> T:
        """Calls `use` to read many tensors. If a run prunes this model meanwhile, it is called again with the next."""
        return use(self)

    def reopened(self) -> "Source":
        """The model that `reading` gave, for use after that has ended."""
        return self

    @abc.abstractmethod
    def has(self, name: str) -> bool:
        """Names are those of `parameters_of`, and `NAME/SLOT` for the optimizer's state."""

    @abc.abstractmethod
    def read(self, name: str, shape: tuple[int, ...], region: tuple[slice, ...]) -> Any:
        """A region of a tensor whose whole shape is `shape`, as an array of any floating-point type."""


@dataclass(kw_only=True)
class View(Source):
    """Another stored model, of which a subclass reads some tensors differently."""

    source: Source

    @classmethod
    def of(cls, source: Source, **own: Any) -> Source:
        return cls(**{one.name: getattr(source, one.name) for one in fields(Source)}, source=source, **own)

    def has(self, name: str) -> bool:
        return self.source.has(name)
