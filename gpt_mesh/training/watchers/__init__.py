"""Ways to watch a run beside its own log. None of them changes it."""
