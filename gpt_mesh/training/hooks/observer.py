"""The base of a run's own hooks. They read the state and never write it, so their order does not matter."""

from typing import Any


class Observer:
    """It may use the weights only at steps where the loop pauses anyway, which `Intervals` names."""

    needs_weights = False  # If it does at every step, no step is queued ahead.

    def measure(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """More metrics, given only the step's own."""
        return {}

    def after_step(self, metrics: dict[str, Any]) -> None:
        """Called with all of them, once the state has taken them in."""

    def asks_to_stop(self) -> bool:
        return False

    def end(self) -> None:
        """Called after the last step."""
