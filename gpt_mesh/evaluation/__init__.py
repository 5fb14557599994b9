"""Scoring text with a model."""
