"""A GPT trainer on Mesh TensorFlow: one model, any mesh, the same numbers."""

from typing import TYPE_CHECKING, Any

from gpt_mesh.config import Config
from gpt_mesh.errors import InputError
from gpt_mesh.hook import Hook

if TYPE_CHECKING:
    from gpt_mesh.estimator import Estimator

__all__ = ["Config", "Estimator", "Hook", "InputError"]


def __getattr__(name: str) -> Any:
    # It imports TensorFlow, which takes seconds that `--help` and the data tools should not pay.
    if name == "Estimator":
        from gpt_mesh.estimator import Estimator

        return Estimator
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
