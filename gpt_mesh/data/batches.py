"""Batches as NumPy arrays, and the `tf.data` pipelines that prepare them while the model runs."""

import atexit
import weakref
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpt_mesh import runtime
from gpt_mesh.data.stream import check_id
from gpt_mesh.errors import InputError, reason_of

PADDING = ~0


class Batch(NamedTuple):
    ids: np.ndarray  # int32 [rows, n_ctx + 1]
    weights: np.ndarray  # float32 [rows, n_ctx]: 1 where that target counts


Batches = Generator[Batch, None, None]


def to_batch(rows: np.ndarray) -> Batch:
    """From sequences in which an id that does not count is given as `~id`."""
    rows = rows.astype(np.int32, copy=False)
    return Batch(np.maximum(rows, ~rows), (rows[:, 1:] >= 0).astype(np.float32))


def padded(rows: np.ndarray, count: int) -> np.ndarray:
    return np.pad(rows.astype(np.int32), ((0, count - len(rows)), (0, 0)), constant_values=PADDING)


def chosen_rows(rows: Sequence[int] | None, batch_size: int) -> np.ndarray:
    chosen = np.arange(batch_size) if rows is None else np.array(rows, np.int64)
    if batch_size < 1 or ((chosen < 0) | (chosen >= batch_size)).any():
        raise ValueError(f"rows {rows} do not lie in a batch of {batch_size}")
    return chosen


def prefetched(read_group: Callable[[int], np.ndarray], finish: Callable[[], None]) -> Batches:
    """Batches from groups 0, 1, 2, ... of shape [batches, rows, n_ctx + 1], which share tf.data's cost."""
    tf = runtime.tensorflow()
    errors: list[Exception] = []

    def guarded(index: np.ndarray) -> np.ndarray:
        try:
            if not errors:
                return read_group(int(index))
        except Exception as error:  # TensorFlow would wrap it, and log a traceback.
            errors.append(error)
        return np.zeros((), np.int32)

    @tf.autograph.experimental.do_not_convert
    def load(index: Any) -> Any:
        return tf.numpy_function(guarded, [index], tf.int32)

    def batches() -> Batches:
        options = tf.data.Options()
        options.autotune.enabled = False
        # A slow read must not take a thread from the model.
        options.threading.private_threadpool_size = 1
        with tf.device("CPU:0"):
            groups = iter(tf.data.Dataset.range(1 << 62).map(load).prefetch(2).with_options(options))
        try:
            while (group := next(groups).numpy()).ndim:
                yield from map(to_batch, group)
            raise errors[0]
        finally:
            del groups
            finish()

    return _closed_at_exit(batches())


def input_fn_batches(
    dataset: Any,
    position: int,
    batch_size: int,
    rows: Sequence[int] | None = None,
    *,
    n_ctx: int,
    n_vocab: int,
    pad_last: bool = False,
) -> Batches:
    """Batches from a user's `tf.data.Dataset` of single sequences, after the first `position` of them."""
    tf = runtime.tensorflow()
    wanted = f"It must return a tf.data.Dataset of single sequences of n_ctx + 1 = {n_ctx + 1} integer ids."
    if not isinstance(dataset, tf.data.Dataset):
        raise InputError(f"input_fn: returned {type(dataset).__name__}. {wanted}")
    spec = dataset.element_spec
    if not (
        isinstance(spec, tf.TensorSpec)
        and spec.dtype.is_integer
        and spec.shape.is_compatible_with([n_ctx + 1])
    ):
        raise InputError(f"input_fn: its dataset holds {spec}. {wanted}")
    chosen = chosen_rows(rows, batch_size)

    def batches() -> Batches:
        try:
            for ids in dataset.skip(position).batch(batch_size).prefetch(2).as_numpy_iterator():
                if ids.shape[1:] != (n_ctx + 1,):
                    raise InputError(
                        f"input_fn: its dataset holds a sequence of shape {ids.shape[1:]}. {wanted}"
                    )
                if ids.min() < 0:
                    raise InputError(f"input_fn: holds the token id {ids.min()}. Ids start at 0.")
                check_id("input_fn", int(ids.max()), n_vocab)
                if len(ids) == batch_size or pad_last:
                    yield to_batch(padded(ids, batch_size)[chosen])
        except tf.errors.OpError as error:
            raise InputError(f"input_fn: its dataset failed ({reason_of(error)}). {wanted}") from error

    return _closed_at_exit(batches())


_OPEN: "weakref.WeakSet[Batches]" = weakref.WeakSet()


def _closed_at_exit(batches: Batches) -> Batches:
    """A prefetching thread that calls Python while the interpreter shuts down would crash it."""
    _OPEN.add(batches)
    return batches


@atexit.register
def _close_all() -> None:
    for batches in list(_OPEN):
        if not batches.gi_running:  # type: ignore[attr-defined]
            batches.close()
