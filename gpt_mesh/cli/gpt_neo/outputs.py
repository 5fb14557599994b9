"""The files that gpt-neo's main.py leaves in the working folder, at the steps at which it writes them."""

import json
import math
import time
from typing import Any

from gpt_mesh import files
from gpt_mesh.cli.arguments import prints_results
from gpt_mesh.console import note
from gpt_mesh.errors import InputError
from gpt_mesh.estimator import Estimator, session_of
from gpt_mesh.hook import Observer
from gpt_mesh.inputs import Inputs

_TEMPERATURE = 0.9
_TOKENS_PAST_THE_CONTEXT = 64


class Outputs(Observer):
    def __init__(self, inputs: Inputs, label: str, prompt: str, entmax: bool) -> None:
        self._inputs, self._label, self._prompt, self._entmax = inputs, label, prompt, entmax
        self._config, self._step = inputs.config, inputs.step
        self._estimator = Estimator(inputs)

    def train(self) -> None:
        if self._config.given.get("eval_steps") and not self._inputs.corpus.has_held_out:
            note("eval_steps: there is no held-out data to evaluate on. Give the dataset an eval_path.")
        self._estimator.train(hooks=[self])
        if session_of(self._estimator).is_out_of_time:
            raise SystemExit(1)  # Status 0 would say that the run is done.

    def after_step(self, metrics: dict[str, Any]) -> None:
        run, self._step = self._config.run, metrics["step"]
        self._write_evaluations()
        is_saved = (
            self._step == self._inputs.train_steps or self._step % (run.steps_per_checkpoint or math.inf) == 0
        )
        if is_saved and self._config.predicting.predict_steps:
            self.predict()

    def predict(self) -> None:
        config, settings = self._config, self._config.predicting
        room = config.context - max(1, len(self._inputs.tokenizer.encode(self._prompt)))
        most = settings.predict_max_steps
        if config.model.mlm_training and most is not None:
            note("predict_max_steps: no effect with mlm_training, whose samples fill the prompt's masks.")
            most = None
        elif config.model.is_causal and most is None:
            most = room if room > 0 else _TOKENS_PAST_THE_CONTEXT
        samples = self._estimator.predict(
            self._prompt,
            num_samples=config.given.get("predict_batch_size", 1),
            max_new_tokens=most,
            temperature=_TEMPERATURE,
            entmax=self._entmax,
        )
        # A masked model's sample is the whole prompt, filled.
        opening = "" if settings.remove_partial_sequences or config.model.mlm_training else self._prompt
        text = "".join(
            f"{'=' * 40} SAMPLE {index} {'=' * 40}\n{opening}{sample['text']}\n{'=' * 80}\n"
            for index, sample in enumerate(samples)
        )
        self._append(f"predictions_{self._label}_{self._step}.txt", text)

    def evaluate(self) -> None:
        """With `eval_steps` 0 and no task, gpt-neo did nothing; here that reads all held-out data."""
        run = self._config.run
        for task in run.benchmarks:
            self._estimator.evaluate(task=task)
            self._write_evaluations()
        if run.benchmarks and not self._config.given.get("eval_steps"):
            return
        if not (self._inputs.has_data and self._inputs.corpus.has_held_out):
            raise InputError(
                "--eval: there is no held-out data. Give the dataset an eval_path, or add eval_datasets=PATH."
            )
        self._estimator.evaluate(steps=self._config.given.get("eval_steps") or None)
        self._write_evaluations()

    def export(self) -> None:
        folder = files.join("export", str(int(time.time())))
        self._estimator.export(folder, format="saved_model")
        if prints_results():
            print(f"Exported step {self._step} to {folder}")

    def _write_evaluations(self) -> None:
        evaluations = session_of(self._estimator).evaluations
        for result in map(evaluations.pop, list(evaluations)):
            line = {"task": result["task"], "current_step": self._step, "global_step": self._step} | result
            if result["task"] == "loss":
                line |= {"task": "validation", "bits per byte": line.pop("bits_per_byte")}
            if result["task"] == "lambada":
                line |= {"lambada_acc": result["accuracy"], "lambada_log_ppl": result["loss"]}
            self._append(f"eval_{self._label}.jsonl", json.dumps(line) + "\n")

    def _append(self, path: str, text: str) -> None:
        """Never replaces, since another prompt or another model may have written there."""
        if prints_results():
            print(text, end="", flush=True)
            with files.open_file(path, "ab") as file:
                file.write(text.encode())
