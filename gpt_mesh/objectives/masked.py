"""A masked language model (Devlin et al., 2019): it predicts hidden tokens from those on both sides."""

from gpt_mesh.mesh.shim import tf
from gpt_mesh.objectives.next_token import NextToken
from gpt_mesh.objectives.objective import DeviceBatch
from gpt_mesh.ops import random

_CHOICE, _FATE, _TOKEN = (random.key_of("masks", draw) for draw in ("choice", "fate", "token"))


class Masked(NextToken):
    protocol = "cross-entropy of the masked tokens, in {}"

    def prepare(self, batch: DeviceBatch, key: tf.Tensor) -> DeviceBatch:
        """Some `ids` are hidden, and only the tokens that were chosen keep their weight."""
        settings = self.settings
        # A batch gives each weight to the token after it. The first token of a row takes that of the second.
        targets, weights = batch["ids"][:, :-1], _shifted(batch["weights"], batch["weights"][:, :1])
        starts = {name: batch[name] for name in ("starts", "origins") if name in batch}
        if settings.mlm_cls_token_id is not None:
            zeros = tf.zeros_like(targets[:, :1])
            targets = _shifted(targets, zeros + settings.mlm_cls_token_id)
            weights = _shifted(weights, weights[:, :1])
            starts = {name: _shifted(tf.where(x > 0, x + 1, 0), zeros) for name, x in starts.items()}

        def is_predicted(ids: tf.Tensor) -> tf.Tensor:
            return tf.reduce_all(tf.not_equal(ids[..., None], settings.unpredicted_ids), -1)

        at = tf.expand_dims(batch["sequence_ids"], 1), tf.range(targets.shape[1])
        choice, fate = (random.uniform(key, tf.constant(draw), *at) for draw in (_CHOICE, _FATE))
        chosen = (choice < settings.mlm_mask_prob) & is_predicted(targets) & (weights > 0)
        same, other = settings.mlm_same_token_prob, settings.mlm_random_token_prob
        shown = tf.where(fate < same + other, targets, settings.mlm_mask_id)
        if other:
            drawn = tf.bitwise.right_shift(random.bits(key, tf.constant(_TOKEN), *at), 1)
            drawn = tf.bitcast(drawn, tf.int32) % settings.vocab_size
            shown = tf.where((fate < other) & is_predicted(drawn), drawn, shown)
        ids, weights = tf.where(chosen, shown, targets), tf.where(chosen, weights, 0.0)
        return {**batch, **starts, "ids": ids, "targets": targets, "weights": weights}


def _shifted(x: tf.Tensor, first: tf.Tensor) -> tf.Tensor:
    return tf.concat([first, x[:, :-1]], 1)
