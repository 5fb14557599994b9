"""Checkpoints that gpt-neo wrote."""

from gpt_mesh.checkpoint.gpt_neo.bundle import newest_in, open_model
