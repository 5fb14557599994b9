"""The steps at which the devices wait for the hooks."""

from dataclasses import dataclass

from gpt_mesh.config import Config


@dataclass(frozen=True)
class Intervals:
    """The steps between the things that need the weights as they are at that step; 0 is never."""

    save: int
    evaluate: int
    sample: int
    profile_bounds: tuple[int, ...]  # The steps after which a profile starts and stops.

    @classmethod
    def of(cls, config: Config) -> "Intervals":
        run, profile = config.run, config.watching.profile_steps
        bounds = (profile[0] - 1, profile[1]) if profile else ()
        return cls(run.steps_per_checkpoint, run.eval_interval, run.steps_per_sample, bounds)

    def pauses_at(self, step: int) -> bool:
        periods = (self.save, self.evaluate, self.sample)
        return step in self.profile_bounds or any(every and step % every == 0 for every in periods)
