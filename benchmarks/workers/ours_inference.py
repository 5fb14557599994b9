"""gpt-mesh through its public interface, for inference.py."""

import itertools

import numpy as np
import texts
from protocol import CASE, jax_peak, serve, watch_device

import gpt_mesh
from gpt_mesh.host import accelerators, runtime


def sample() -> None:
    runtime.own_process()  # As the `gpt-mesh` command does.
    settings = {"precision": CASE.precision, "predict_batch_size": CASE.batch}
    estimator, prompts = gpt_mesh.Estimator.load(f"hf:{CASE.model}", **settings), texts.prompts(*CASE.prompts)

    def generate() -> None:
        results = estimator.predict(prompts, max_new_tokens=CASE.new_tokens, temperature=0)
        assert all(len(result["ids"]) == CASE.new_tokens for result in results), "A sample ended early."

    serve(generate, len(prompts) * CASE.new_tokens)


def score() -> None:
    model = gpt_mesh.HarnessModel(gpt_mesh.Estimator.load(f"hf:{CASE.model}", precision=CASE.precision))
    from lm_eval.api.instance import Instance

    requests = [Instance("loglikelihood", {}, pair, i) for i, pair in enumerate(texts.passages(CASE.texts))]
    serve(lambda: model.loglikelihood(requests), CASE.tokens, lambda: model.loglikelihood(requests[:100]))


def estimators() -> None:
    """Each round makes, trains, samples and drops a model of a width that no other has."""
    widths = itertools.count(64, 4)

    def make() -> None:
        width = next(widths)
        model = {"n_layer": 1, "n_head": 4, "n_embd": width, "n_ctx": 64, "tokenizer": "bytes"}
        run = {"train_batch_size": 8, "train_steps": 2, "precision": CASE.precision, "model_path": f"{width}"}
        estimator = gpt_mesh.Estimator(gpt_mesh.Config(model | run | {"architecture": "gpt2"}))
        rows = np.ones((16, 65), np.int32)
        estimator.train(lambda _: runtime.tensorflow().data.Dataset.from_tensor_slices(rows))
        estimator.predict("To be", max_new_tokens=4)

    serve(make, 1)


if accelerators.nvidia_gpu_present():
    watch_device(jax_peak)
{"sample": sample, "score": score, "estimators": estimators}[CASE.task]()
