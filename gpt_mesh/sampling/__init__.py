"""Generating text with a key-value cache, on any mesh."""
