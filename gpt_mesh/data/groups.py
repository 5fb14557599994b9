"""Packing prompts with their replies into rows, so that the replies share one pass over their prompt.

A group's first reply follows its prompt, as in any example. Each later one is an example that starts with the prompt's
last id, and whose column `shared` says how many ids of that earlier example it sees before its own.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpt_mesh.data import bins
from gpt_mesh.data.batches import Batch

MOST_GROUPS = 64  # In a row.


class Reply(NamedTuple):
    ids: Sequence[int] | np.ndarray
    columns: Mapping[str, Any]  # For `weights` and the objective's: a number, or one for each id.


class Group(NamedTuple):
    prompt: np.ndarray
    replies: list[Reply]

    @property
    def size(self) -> int:
        return len(self.prompt) - 1 + sum(len(reply.ids) + 1 for reply in self.replies)


def packed(groups: Sequence[Group], n_ctx: int, names: Sequence[str]) -> Batch:
    """As few rows as they need. Of the columns in `names`, `pair` numbers the groups of each row."""
    groups, width = [part for group in groups for part in _parts(group, n_ctx + 1)], n_ctx + 1
    rows = bins.pack([max(group.size, -(-width // MOST_GROUPS)) for group in groups], width)
    types = {"ids": np.int32, "firsts": bool, "shared": np.int32} | dict.fromkeys(
        ["weights", *names], np.float32
    )
    batch: Batch = {name: np.zeros((len(rows), width), dtype) for name, dtype in types.items()}
    for index, row in enumerate(rows):
        own = {name: x[index] for name, x in batch.items()}
        for number, (which, at, _) in enumerate(row):
            prompt, shared = groups[which].prompt, 0
            for ids, columns in groups[which].replies:
                first, stop = at + len(prompt) - shared, at + len(prompt) - shared + len(ids)
                own["ids"][at:stop] = [*prompt[shared:], *ids]
                own["firsts"][at], own["shared"][at] = True, shared
                for name, values in {"pair": number, **columns}.items():
                    if name in own:
                        own[name][first - 1 : stop - 1] = values
                at, shared = stop, len(prompt) - 1
    return {name: x if name == "ids" else x[:, :-1] for name, x in batch.items()}


def _parts(group: Group, width: int) -> Iterator[Group]:
    """Replies that do not fit one row go on in others, each with the prompt again."""
    for row in bins.pack([len(reply.ids) + 1 for reply in group.replies], width - len(group.prompt) + 1):
        yield Group(group.prompt, [group.replies[span.text] for span in row])
