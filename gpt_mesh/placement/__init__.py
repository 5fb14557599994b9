"""A model's parameters on a mesh: where they are stored, and how a program reads them."""

from gpt_mesh.placement.model import PlacedModel
from gpt_mesh.placement.storage import Storage
