"""The model that is exported, wherever its weights are."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpt_mesh import ops
from gpt_mesh.checkpoint import adapters
from gpt_mesh.checkpoint.source import Progress, Source, whole_region
from gpt_mesh.checkpoint.vocabulary import Grown
from gpt_mesh.config import ModelSettings
from gpt_mesh.placement.boundaries import Boundaries
from gpt_mesh.tokenizer import Tokenizer

# (a parameter's name, its shape) -> its whole value
ReadWhole = Callable[[str, tuple[int, ...]], np.ndarray]


@dataclass(frozen=True)
class Exported:
    settings: ModelSettings
    read: ReadWhole
    tokenizer: Tokenizer | None
    dtype: str  # The safetensors type that loses nothing.
    writes: bool  # With several processes all read, since that is a collective, and the first one writes.
    tuning: ops.Tuning = ops.Tuning()
    origins: tuple[str, ...] = ()  # The models that its frozen weights may have come from, nearest first.
    source: Source | None = None  # What `read` reads, if that is a stored model.
    context: int | None = None
    boundaries: Boundaries = Boundaries()
    progress: Progress = Progress()  # Of the run that made it, if that is known.
    resolved: Mapping[str, Any] = field(default_factory=dict)  # That run's settings.

    def reading(self, use: Callable[["Exported"], None]) -> None:
        """Like `Source.reading`: all weights come from one checkpoint, even while its run prunes."""
        if self.source:
            self.source.reading(lambda current: use(replace(self, read=reader_of(Grown.of(current)))))
        else:
            use(self)

    def merged(self) -> "Exported":
        """The plain model that computes the same."""

        def read(name: str, shape: tuple[int, ...]) -> np.ndarray:
            whole = whole_region(shape)
            return adapters.merged(
                lambda name, shape, _: self.read(name, shape), self.tuning, name, shape, whole
            )

        return replace(self, read=read, tuning=ops.Tuning())


def reader_of(source: Source) -> ReadWhole:
    return lambda name, shape: np.asarray(source.read(name, shape, whole_region(shape)))
