"""The GPT, in named dimensions."""

from gpt_mesh.model.gpt import gpt, parameters_of
from gpt_mesh.model.scope import Cache, Dimensions, Tokens
