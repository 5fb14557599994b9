"""Checkpoints that gpt-neo wrote."""

from gpt_mesh.checkpoint.source import Source
from gpt_mesh.config import Config


def open_model(model: str, config_file: str | None) -> Source | None:
    """None if `model` is not one of gpt-neo's folders or checkpoints."""
    return None


def newest_in(model_path: str, config: Config) -> Source | None:
    """The checkpoint that a run with this config resumes from in place, if there is one."""
    return None
