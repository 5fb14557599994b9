"""A GPT trainer on Mesh TensorFlow: one model, any mesh, the same numbers."""

import importlib
from typing import TYPE_CHECKING, Any

from gpt_mesh.config import Config
from gpt_mesh.errors import InputError
from gpt_mesh.hook import Hook
from gpt_mesh.plugins import register_branch, register_objective, register_reward

if TYPE_CHECKING:
    from gpt_mesh.estimator import Estimator
    from gpt_mesh.harness import HarnessModel as HarnessModel

# `HarnessModel` is public too. It is left out because `import *` would then need the extra `harness`.
__all__ = [
    "Config",
    "Estimator",
    "Hook",
    "InputError",
    "register_branch",
    "register_objective",
    "register_reward",
]

# These import TensorFlow, which takes seconds that `--help` and the data tools should not pay.
_LAZY = {"Estimator": "gpt_mesh.estimator", "HarnessModel": "gpt_mesh.harness"}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
