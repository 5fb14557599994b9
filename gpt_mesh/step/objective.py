"""What a model is asked to predict: from rows of n_ctx + 1 ids to inputs, targets and weights."""

from collections.abc import Mapping

from gpt_mesh import ops
from gpt_mesh.config import ModelSettings
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.ops import entmax, random

Rows = Mapping[str, tf.Tensor]

_CHOICE, _FATE, _TOKEN = (random.key_of("masks", draw) for draw in ("choice", "fate", "token"))


def with_targets(rows: Rows) -> Rows:
    """Rows that carry no targets of their own predict their next tokens."""
    if "targets" in rows:
        return rows
    return {**rows, "ids": rows["ids"][:, :-1], "targets": rows["ids"][:, 1:]}


def masked(settings: ModelSettings, rows: Rows, key: tf.Tensor, sequence_ids: tf.Tensor) -> Rows:
    """The rows as a masked model reads them: `ids` with some hidden, `targets`, and `weights` of 1 for those chosen.

    A token's fate follows from the key, its row's entry in `sequence_ids` and its position alone.
    """
    # A row's last id is the next row's first. Any other is real if it counted as a target, or opens a row that does.
    targets, weights = rows["ids"][:, :-1], _shifted(rows["weights"], rows["weights"][:, :1])
    starts = {name: rows[name] for name in ("starts", "origins") if name in rows}
    if settings.mlm_cls_token_id is not None:
        first = tf.zeros_like(targets[:, :1])
        targets, weights = (
            _shifted(targets, first + settings.mlm_cls_token_id),
            _shifted(weights, weights[:, :1]),
        )
        starts = {name: _shifted(tf.where(x > 0, x + 1, 0), first) for name, x in starts.items()}

    def is_predicted(ids: tf.Tensor) -> tf.Tensor:
        return tf.reduce_all(tf.not_equal(ids[..., None], settings.unpredicted_ids), -1)

    at = sequence_ids[:, None], tf.range(targets.shape[1])
    choice, fate = (random.uniform(key, tf.constant(draw), *at) for draw in (_CHOICE, _FATE))
    chosen = (choice < settings.mlm_mask_prob) & is_predicted(targets) & (weights > 0)
    same, other = settings.mlm_same_token_prob, settings.mlm_random_token_prob
    shown = tf.where(fate < same + other, targets, settings.mlm_mask_id)
    if other:
        drawn = tf.bitwise.right_shift(random.bits(key, tf.constant(_TOKEN), *at), 1)
        drawn = tf.bitcast(drawn, tf.int32) % settings.vocab_size
        shown = tf.where((fate < other) & is_predicted(drawn), drawn, shown)
    ids = tf.where(chosen, shown, targets)
    return {**rows, **starts, "ids": ids, "targets": targets, "weights": tf.cast(chosen, tf.float32)}


def loss_and_gradients(
    settings: ModelSettings, head: ops.Head, targets: mtf.Tensor, weights: mtf.Tensor
) -> tuple[mtf.Tensor, list[mtf.Tensor]]:
    if settings.entmax_loss:
        return entmax.loss_and_gradients(head, targets, weights)
    return ops.loss_and_gradients(head, targets, weights, settings.z_loss)


def losses(settings: ModelSettings, head: ops.Head, targets: mtf.Tensor) -> mtf.Tensor:
    return (entmax.score if settings.entmax_loss else ops.score)(head, targets)[0]


def _shifted(x: tf.Tensor, first: tf.Tensor) -> tf.Tensor:
    return tf.concat([first, x[:, :-1]], 1)
