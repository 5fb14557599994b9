"""What a token sees of its row, and where its position counts from. Training, scoring and sampling share this rule."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Boundaries:
    """An example stands alone, and is never cut. A row of plain text is cut into documents if there is an `eos_id`."""

    eos_id: int | None = None
    restart_positions: bool = False  # Whether a document's positions count from its start, or from the row's.

    def columns(
        self, ids: np.ndarray, firsts: np.ndarray | None = None, shared: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        """The `starts`, `origins` and perhaps `prefixes` of `Tokens`, for ids [rows, length] and a batch's columns."""
        starts = _starts(ids, self.eos_id, firsts)
        if shared is not None:
            taken = np.take_along_axis(shared, starts, 1)
            roots = np.maximum.accumulate(np.where(taken > 0, 0, starts), axis=1)
            return {"starts": starts, "origins": starts - taken, "prefixes": roots}
        origins = starts if self.restart_positions else _starts(ids, None, firsts)
        return {"starts": starts, "origins": origins}

    def columns_if_any(self, ids: np.ndarray, firsts: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """Without those that the rule leaves at zero, since attention is faster without a mask."""
        is_packed = firsts is not None and bool(firsts[:, 1:].any())
        needed = {"starts": self.eos_id is not None, "origins": self.restart_positions}
        return {name: x for name, x in self.columns(ids, firsts).items() if needed[name] or is_packed}


def _starts(ids: np.ndarray, eos_id: int | None, firsts: np.ndarray | None = None) -> np.ndarray:
    """For each token, where its document begins: at the last end-of-text, with which an empty prompt starts too.

    In a row of examples, `firsts` marks where each begins instead, since a turn may end with end-of-text.
    """
    begins = ids == (-1 if eos_id is None else eos_id)
    if firsts is not None:
        begins = np.where(firsts[:, :1], firsts, begins)
    return np.maximum.accumulate(np.where(begins, np.arange(ids.shape[1], dtype=np.int32), 0), axis=1)
