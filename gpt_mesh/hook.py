"""The way into a training run."""

from typing import Any


class Hook:
    """Override any of these, and pass an instance to `Estimator.train`."""

    needs_weights: bool = True
    """False promises that `after_step` does not use the estimator, so an accelerator need not wait for it."""

    def begin(self, estimator: Any) -> None:
        """Called before the first step."""

    def after_step(self, metrics: dict[str, Any]) -> None:
        """Called with the fields of the step's line in `metrics.jsonl`. Fields that it adds are logged too."""

    def end(self) -> None:
        """Called after the last step, once it is saved."""
