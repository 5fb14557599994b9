"""Typed, frozen settings: loading, overrides and checks. Imports no TensorFlow."""

from gpt_mesh.config.config import Config
from gpt_mesh.config.layout import Layout
from gpt_mesh.config.mesh import MeshSettings
from gpt_mesh.config.model import ModelSettings
from gpt_mesh.config.optimizer import OptimizerSettings
from gpt_mesh.config.reading import shipped_folder
