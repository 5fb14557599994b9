"""The files that gpt-neo's main.py leaves in the working folder, at the steps at which it writes them."""

import json
import math
import time
from typing import Any

from gpt_mesh import files
from gpt_mesh.cli.arguments import prints_results
from gpt_mesh.console import note
from gpt_mesh.errors import InputError
from gpt_mesh.estimator import Estimator
from gpt_mesh.hook import Hook
from gpt_mesh.inputs import Inputs
from gpt_mesh.training import preflight

_TEMPERATURE = 0.9
_TOKENS_PAST_THE_CONTEXT = 64


class OutputFiles(Hook):
    needs_weights = False  # It uses them only at checkpoints, where the loop pauses anyway.

    def __init__(self, inputs: Inputs, label: str, prompt: str, entmax: bool) -> None:
        self._inputs, self._label, self._prompt, self._entmax = inputs, label, prompt, entmax
        self._config, self._step = inputs.config, inputs.progress.step
        self._estimator = Estimator(inputs)

    def train(self) -> None:
        if self._config.given.get("eval_steps") and not self._inputs.data.has_held_out:
            note("eval_steps: there is no held-out data to evaluate on. Give the dataset an eval_path.")
        if (loop := self._estimator.train(hooks=[self]).loop) and loop.was_cut_short:
            raise SystemExit(1)  # Status 0 would say that the run is done.

    def after_step(self, metrics: dict[str, Any]) -> None:
        run, self._step = self._config.run, metrics["step"]
        evaluations = self._estimator.run.evaluations if self._estimator.run else {}
        for task in list(evaluations):
            self._write(evaluations.pop(task))
        is_due = self._step % (run.steps_per_checkpoint or math.inf) == 0
        if self._config.predicting.predict_steps and (
            is_due or self._step == preflight.train_steps(self._inputs)
        ):
            self.predict()

    def predict(self) -> None:
        config, settings = self._config, self._config.predicting
        room = config.context - max(1, len(self._inputs.data.tokenizer.encode(self._prompt)))
        most = settings.predict_max_steps
        if not config.model.is_causal and most is not None:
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
        opening = "" if settings.remove_partial_sequences or not config.model.is_causal else self._prompt
        text = "".join(
            f"{'=' * 40} SAMPLE {index} {'=' * 40}\n{opening}{sample['text']}\n{'=' * 80}\n"
            for index, sample in enumerate(samples)
        )
        self._append(f"predictions_{self._label}_{self._step}.txt", text)

    def evaluate(self) -> None:
        """With `eval_steps` 0 and no task, gpt-neo did nothing; here that reads all held-out data."""
        run = self._config.run
        for task in run.benchmarks:
            self._write(self._estimator.evaluate(task=task))
        if run.benchmarks and not self._config.given.get("eval_steps"):
            return
        if not self._inputs.data.has_held_out:
            raise InputError(
                "--eval: there is no held-out data. Give the dataset an eval_path, or add eval_datasets=PATH."
            )
        self._write(self._estimator.evaluate(steps=self._config.given.get("eval_steps") or None))

    def export(self) -> None:
        folder = files.join("export", str(int(time.time())))
        self._estimator.export(folder, format="saved_model")
        if prints_results():
            print(f"Exported step {self._step} to {folder}")

    def _write(self, result: dict[str, Any]) -> None:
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
