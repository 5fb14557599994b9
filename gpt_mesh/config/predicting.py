"""The settings of the samples that `main.py` writes to files."""

from dataclasses import dataclass

from gpt_mesh.config.declare import setting


@dataclass(frozen=True)
class PredictSettings:
    predict_steps: int = setting(
        0,
        "Above 0, sample at each checkpoint: `main.py` into a file, `gpt-mesh train` on the screen.",
        least=0,
    )
    predict_max_steps: int | None = setting(
        None, "The most new tokens in a sample of `main.py`; when absent, it fills the context.", least=0
    )
    remove_partial_sequences: bool = setting(False, "Leave the prompt out of the samples of `main.py`.")
