"""A batch is named columns, as NumPy arrays with one entry for each row.

    ids       int32 [rows, n_ctx + 1]
    weights   float32 [rows, n_ctx]: how much each id but the first counts as a target
    firsts    bool [rows, n_ctx]: where an example begins. Plain text does not have it
    shared    int32 [rows, n_ctx]: where an example begins, how many ids it takes from the start of an earlier one

An objective may declare more, which an `input_fn` then gives.
"""

import atexit
import weakref
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import numpy as np

from gpt_mesh.errors import InputError, reason_of
from gpt_mesh.host import runtime

Batch = dict[str, np.ndarray]
Batches = Generator[Batch, None, None]
# Open `tf.data` iterators are closed at exit, since a prefetching thread that calls Python would crash it.
_OPEN: "weakref.WeakSet[Any]" = weakref.WeakSet()
atexit.register(lambda: [batches.close() for batches in list(_OPEN) if not batches.gi_running])


def blank(rows: int, n_ctx: int, has_examples: bool = False, shares_prefixes: bool = False) -> Batch:
    """In which every target counts."""
    batch = {"ids": np.zeros((rows, n_ctx + 1), np.int32), "weights": np.ones((rows, n_ctx), np.float32)}
    batch |= {"firsts": np.zeros((rows, n_ctx), bool)} if has_examples else {}
    return batch | ({"shared": np.zeros((rows, n_ctx), np.int32)} if shares_prefixes else {})


def rows_of(batch: Batch, index: Any) -> Batch:
    return {name: x[index] for name, x in batch.items()}


def put(batch: Batch, index: Any, part: Batch) -> None:
    for name, x in part.items():
        batch[name][index] = x


def check_id(where: str, id_: int, n_vocab: int) -> None:
    if id_ >= n_vocab:
        fix = "Raise n_vocab, or use data from the model's tokenizer."
        raise InputError(f"{where}: holds the token id {id_}, but n_vocab is {n_vocab}. {fix}")


def input_fn_batches(
    dataset: Any,
    shapes: Mapping[str, tuple[int, ...]],
    n_vocab: int,
    position: int,
    batch_size: int,
    rows: Sequence[int] | None = None,
) -> Batches:
    """Batches from a user's `tf.data.Dataset` of single rows, after the first `position` of them.

    `shapes` are those of a row's columns. With `rows`, it gives those of each whole batch.
    """
    tf, listed = runtime.tensorflow(), ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
    wanted = (
        f"It must return a tf.data.Dataset of single sequences of n_ctx + 1 = {shapes['ids'][0]} integer ids, "
        f"or of dicts with {listed}."
    )
    if not isinstance(dataset, tf.data.Dataset):
        raise InputError(f"input_fn: returned {type(dataset).__name__}. {wanted}")
    specs = dataset.element_spec if isinstance(dataset.element_spec, dict) else {"ids": dataset.element_spec}
    for name in sorted((specs.keys() ^ shapes.keys()) - {"weights"}, key=str):
        problem = (
            "lacks the column" if name in shapes else "has a column that the objective does not declare:"
        )
        raise InputError(f'input_fn: its dataset {problem} "{name}". {wanted}')
    for name, spec in specs.items():
        is_tensor = isinstance(spec, tf.TensorSpec) and spec.shape.is_compatible_with(shapes[name])
        if not is_tensor or spec.dtype == tf.string or (name == "ids" and not spec.dtype.is_integer):
            raise InputError(f"input_fn: its dataset holds {spec} as {name}. {wanted}")

    def checked(given: Any) -> Batch:
        batch = given if isinstance(given, dict) else {"ids": given}
        for name, x in batch.items():
            if x.shape[1:] != shapes[name]:
                raise InputError(f"input_fn: gave {name} of shape {x.shape[1:]}. {wanted}")
            if not np.isfinite(x).all():
                raise InputError(f"input_fn: its column {name} holds NaN or infinity. Remove such rows.")
            if name in ("ids", "weights") and x.min() < 0:
                raise InputError(f"input_fn: its column {name} holds {x.min()}, and {name} start at 0.")
        check_id("input_fn", int(batch["ids"].max()), n_vocab)
        typed = {name: x.astype(np.int32 if name == "ids" else np.float32) for name, x in batch.items()}
        return blank(len(typed["ids"]), shapes["weights"][0]) | typed

    def batches() -> Batches:
        try:
            for batch in map(
                checked, dataset.skip(position).batch(batch_size).prefetch(2).as_numpy_iterator()
            ):
                if rows is None:
                    yield batch
                elif len(batch["ids"]) == batch_size:
                    yield rows_of(batch, list(rows))
        except tf.errors.OpError as error:
            raise InputError(f"input_fn: its dataset failed ({reason_of(error)}). {wanted}") from error

    _OPEN.add(generator := batches())
    return generator
