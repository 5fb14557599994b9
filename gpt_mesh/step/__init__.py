"""One training step, as every device runs it."""
