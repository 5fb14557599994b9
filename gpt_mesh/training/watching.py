"""The hooks that watch a run from its first process."""

from gpt_mesh.config import Config
from gpt_mesh.hook import Hook
from gpt_mesh.planning.plan import Plan


def before_log(config: Config, plan: Plan) -> list[Hook]:
    """Those that add fields to a step's metrics."""
    return []


def after_log(config: Config, step: int) -> list[Hook]:
    """Those that show or store them elsewhere."""
    return []
