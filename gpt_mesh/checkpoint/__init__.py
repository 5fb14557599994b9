"""Stored models: our own checkpoints, and other people's."""
