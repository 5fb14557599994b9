"""The way into a training run."""

from typing import Any


class Hook:
    """Override any of these, and pass an instance to `Estimator.train`."""

    def begin(self, estimator: Any) -> None:
        """Called before the first step."""

    def after_step(self, metrics: dict[str, Any]) -> None:
        """Called with the fields of the step's line in `metrics.jsonl`."""

    def end(self) -> None:
        """Called after the last step, once it is saved."""
