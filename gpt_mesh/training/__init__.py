"""The training loop, and the hooks that watch it."""
