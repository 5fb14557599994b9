"""Preferences: DPO (Rafailov et al., 2023), IPO (Azar et al., 2023) and SimPO (Meng et al., 2024).

A reply's score is its log-probability less the reference's, and a pair's margin is the chosen one's less the other's.
"""

from gpt_mesh.data.groups import MOST_GROUPS, Group, Reply
from gpt_mesh.data.records import Ranked
from gpt_mesh.mesh.shim import tf
from gpt_mesh.objectives.logprobs import OfLogprobs

_SIMPO_MARGIN = 0.5


class Preference(OfLogprobs):
    protocol = "the preference loss of each pair"

    def group(self, record: Ranked) -> Group:
        """A pair's weights sum to 1, and `factor` is each token's part in its margin."""
        sides = {1: record.chosen, -1: record.rejected}
        total, replies = sum(counts.sum() for _, counts in sides.values()), []
        for sign, (ids, counts) in sides.items():
            length = 1 if self.settings.preference_loss == "sigmoid" else counts.sum()
            replies.append(Reply(ids, {"weights": counts / total, "factor": sign * counts / length}))
        return Group(record.ids, replies)

    def function(self, logprobs: tf.Tensor, columns: dict[str, tf.Tensor]) -> list[tf.Tensor]:
        beta, factors = self.settings.preference_beta, columns["factor"]
        scores = tf.where(tf.not_equal(factors, 0), logprobs + columns.get("reference", 0.0), 0.0) * factors
        pairs = tf.one_hot(tf.cast(columns["pair"], tf.int32), MOST_GROUPS)
        margins = tf.reduce_sum(scores[..., None] * pairs, 1, keepdims=True)
        margins = tf.reduce_sum(margins * pairs, 2)  # Each token has its pair's.
        losses = {
            "sigmoid": lambda: tf.math.softplus(-beta * margins),
            "ipo": lambda: tf.square(margins - 1 / (2 * beta)),
            "simpo": lambda: tf.math.softplus(_SIMPO_MARGIN - beta * margins),
        }
        return [losses[self.settings.preference_loss](), tf.cast(margins > 0, tf.float32), beta * margins]
