"""What a model is asked to predict, and the loss by which it learns. Start reading at `objective.py`."""

from gpt_mesh.config import ModelSettings
from gpt_mesh.objectives.distill import Distill
from gpt_mesh.objectives.entmax import Entmax
from gpt_mesh.objectives.masked import Masked
from gpt_mesh.objectives.next_token import NextToken
from gpt_mesh.objectives.objective import Objective
from gpt_mesh.objectives.plugin import Registered
from gpt_mesh.objectives.preference import Preference
from gpt_mesh.objectives.reward import Reward

_BUILT_IN: dict[str, type[Objective]] = {
    "next_token": NextToken,
    "masked": Masked,
    "entmax": Entmax,
    "preference": Preference,
    "reward": Reward,
    "distill": Distill,
}


class _MaskedEntmax(Masked, Entmax):
    """gpt-neo allows both of its keys at once."""

    protocol = "the entmax loss of the masked tokens, in {}"


def objective_of(settings: ModelSettings) -> Objective:
    if settings.mlm_training and settings.entmax_loss:
        return _MaskedEntmax(settings)
    return _BUILT_IN.get(settings.objective_name, Registered)(settings)
