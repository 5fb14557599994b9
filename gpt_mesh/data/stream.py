"""Token files end to end, as one stream of ids."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpt_mesh.data.batches import Batch, check_id
from gpt_mesh.data.cache import digest
from gpt_mesh.data.formats.token_file import TokenFile


class Stream:
    """Ids with random access."""

    shares_prefixes = False  # Whether its sequences have the column `shared`.

    def __init__(self, name: str, token_files: Sequence[TokenFile]) -> None:
        self.name, self.files = name, [file for file in token_files if file.tokens]
        self._starts = np.cumsum([0, *(file.tokens for file in self.files)])
        self.tokens = self.unpadded_tokens = int(self._starts[-1])
        self.checksum = digest(*(file.checksum for file in self.files))

    def check_ids(self, n_vocab: int) -> None:
        """Fails at once if an id is known not to fit."""
        for file in self.files:
            check_id(file.name, file.max_id, n_vocab)

    def sequences(self, first: int, stop: int, n_ctx: int, n_vocab: int) -> Batch:
        """Those from `first` up to `stop`. They have `weights` only if some target does not count."""
        ids, columns = self.read(first * n_ctx, min(self.tokens, stop * n_ctx + 1), n_vocab), {}
        if missing := (1 - len(ids)) % n_ctx:  # Padding fills the last one.
            columns["weights"] = (np.arange(len(ids) - 1 + missing) < len(ids) - 1).reshape(-1, n_ctx)
            ids = np.pad(ids, (0, missing))
        return {"ids": sliding_window_view(ids, n_ctx + 1)[::n_ctx], **columns}

    def read(self, start: int, stop: int, n_vocab: int) -> np.ndarray:
        parts, first = [], int(np.searchsorted(self._starts, start, "right")) - 1
        for index in range(first, int(np.searchsorted(self._starts, stop))):
            file, offset = self.files[index], int(self._starts[index])
            parts.append(file.read(max(0, start - offset), min(stop - offset, file.tokens)))
            check_id(file.name, int(parts[-1].max()), n_vocab)
        return np.concatenate(parts, dtype=np.uint16 if n_vocab <= 1 << 16 else np.int32, casting="unsafe")
