"""Optimizers and learning-rate schedules."""

from gpt_mesh.config import OptimizerSettings
from gpt_mesh.mesh.shim import tf
from gpt_mesh.optim.adafactor import Adafactor
from gpt_mesh.optim.adam import AdamW, NeoAdam
from gpt_mesh.optim.muon import Muon
from gpt_mesh.optim.optimizer import Optimizer, Step, Update
from gpt_mesh.optim.schedule import learning_rate
from gpt_mesh.optim.stacks import apply_updates

_OPTIMIZERS: dict[str, type[Optimizer]] = {
    "adam": NeoAdam,
    "adamw": AdamW,
    "adafactor": Adafactor,
    "muon": Muon,
}


def make_optimizer(settings: OptimizerSettings, precision: str) -> Optimizer:
    return _OPTIMIZERS[settings.opt_name](settings, tf.as_dtype(precision))
