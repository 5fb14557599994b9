"""Small models, small data, and ways to look inside a run."""

import itertools
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from gpt_mesh import Config, Estimator, files
from gpt_mesh.cli import main
from gpt_mesh.mesh.shim import tf
from gpt_mesh.placement.boundaries import Boundaries
from gpt_mesh.step.graph import Batching, TrainingGraph
from gpt_mesh.training.trainer import Call, Trainer

ROOT = Path(__file__).resolve().parents[1]

# Kernels are compiled once per shape, so tests that keep to this shape are much faster. Tracing takes most
# of a test's time, so only tests of the model itself ask for a second layer.
SMALL = {
    "architecture": "gpt2",
    "n_layer": 1,
    "n_head": 4,
    "n_embd": 32,
    "n_ctx": 16,
    "n_vocab": 257,
    "tokenizer": "bytes",
    "train_batch_size": 4,
    "train_steps": 3,
    "lr": 0.01,
    "weight_decay": 0.1,
}
XLA = {"device": "xla-cpu"}
DROPOUT = {"embed_dropout": 0.1, "attn_dropout": 0.1, "res_dropout": 0.1}
TWO_BY_TWO = {
    "device_count": 4,
    "mesh_shape": "x:2,y:2",
    "layout": "batch:x,heads:y,intermediate_expanded:y,vocab:y",
}

_folders = itertools.count()


def small(**overrides):
    """A small config with a folder of its own."""
    return Config({**SMALL, "model_path": f"run-{next(_folders)}"}, "small").replace(**overrides)


def text_config(folder, **overrides):
    """A small run on the built-in text."""
    return small(**{"datasets": "python-docs", "eval_steps": 2, "model_path": folder} | overrides)


def text_config_file(folder, **overrides):
    path = Path(f"{folder}.json")
    path.write_text(json.dumps(text_config(folder, **overrides).given))
    return path


def random_ids(rows, length, n_vocab=257, seed=0):
    return np.random.default_rng(seed).integers(0, n_vocab, (rows, length)).astype(np.int32)


def random_input_fn(params):
    return tf.data.Dataset.from_tensor_slices(random_ids(512, params["n_ctx"] + 1, params["n_vocab"]))


def trained(**overrides):
    return Estimator(small(**overrides)).train(random_input_fn)


class OneDevice:
    """Plain runs, each made once for all tests. Ask for one before patching anything, and do not train it on."""

    def __init__(self, folder):
        self._folder, self._runs = folder, {}

    def run(self, numbers=()):
        key = repr(sorted(dict(numbers).items()))
        if key not in self._runs:
            self._runs[key] = trained(**dict(numbers), model_path=str(self._folder / str(len(self._runs))))
        return self._runs[key]

    def copy(self, folder, **numbers):
        """The config of a finished run in `folder`, which the test may change."""
        config = self.run(numbers).config
        shutil.copytree(config.model_path, folder)
        return config.replace(model_path=folder)

    def check(self, numbers, placement):
        return assert_same_run(trained(**numbers | placement), self.run(numbers))


def metrics_of(run, key=None):
    folder = run if isinstance(run, str | Path) else run.config.model_path
    lines = [json.loads(line) for line in files.read_bytes(f"{folder}/metrics.jsonl").splitlines()]
    return np.array([line[key] for line in lines]) if key else lines


def weights_of(estimator):
    """As the devices hold them."""
    model = estimator.model.placed
    return {name: model.whole(name) for name in model.stored}


def perturbed(estimator, std=0.1):
    """Moves every weight off its initial value, so that zero biases and unit gains hide no mistake."""
    rng, model = np.random.default_rng(1), estimator.model.placed
    moved = {name: np.float32(x + rng.normal(0, std, x.shape)) for name, x in weights_of(estimator).items()}
    for name, variable in model.weights.items():
        variable.restore(name, lambda name, shape, region: moved[name][region])
    return estimator


def gradients_of(estimator, ids, counted=None, **columns):
    """The loss and the gradients of a real training step, which a memoryless Adam leaves in its first moment."""
    config, model = (
        estimator.config.replace(beta1=0, lr=0, gradient_clipping=None),
        estimator.model.placed,
    )
    most = config.tokens_per_mb_per_replica and config.tokens_per_mb_per_replica // config.n_ctx
    batching = Batching.of(model.mesh.layout.share(len(ids)), most)
    with model.mesh.targeted():
        graph = TrainingGraph(config, model.storage, batching, model.dtype.name)
    slots = {name: model.mesh.variable(sharding) for name, sharding in graph.slots.items()}
    trainer = Trainer(
        graph,
        model.mesh,
        model.weights | slots,
        Boundaries(256 if config.mask_documents else None, config.restart_positions),
    )
    counted = np.ones(ids[:, 1:].shape, np.float32) if counted is None else counted
    trainer.queue(Call({"ids": ids, "weights": counted, **columns}, 0))
    result = trainer.finish()
    gradients = {name: np.zeros(p.layer.shape) for name, p in model.stored.items() if p.trains}
    for name in graph.trained:
        for each, region, value in slots[f"{name}/adam_m"].stored(name):
            gradients[each][region] = value.numpy()
    return result.metrics.loss, gradients


def relative_error(actual, expected):
    """Of arrays or of dicts of them, against the norm of all that is expected."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = (
            np.concatenate([np.ravel(side[name]) for name in expected]) for side in (actual, expected)
        )
    return np.linalg.norm(np.float64(actual) - expected) / np.linalg.norm(np.float64(expected))


def assert_same_run(actual, expected, tolerance=1e-4, keys=("loss", "grad_norm")):
    """Returns the relative errors."""
    errors = {key: np.abs(metrics_of(actual, key) / metrics_of(expected, key) - 1).max() for key in keys}
    # The key bias has no true gradient, so Adam turns its rounding errors into whole steps.
    weights = [
        {name: x for name, x in weights_of(run).items() if "key/bias" not in name}
        for run in (actual, expected)
    ]
    errors["weights"] = relative_error(*weights)
    assert all(error < tolerance for error in errors.values()), errors
    return {key: float(error) for key, error in errors.items()}


def assert_same_bits(actual, expected):
    assert [line["loss"] for line in metrics_of(actual)] == [line["loss"] for line in metrics_of(expected)]
    np.testing.assert_equal(weights_of(actual), weights_of(expected))


def command(capsys, *arguments):
    """Runs the command line in this process. Returns its status, stdout and stderr."""
    capsys.readouterr()
    try:
        main.main([str(argument) for argument in arguments])
    except SystemExit as exit_:
        return exit_.code, *capsys.readouterr()


def as_overrides(values):
    return [f"{key}={json.dumps(value)}" for key, value in values.items()]


def process(*arguments, **options):
    """Starts the command line in a process of its own."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-m", "gpt_mesh", *map(str, arguments)], **pipes | options)


def files_in(page):
    """Those that a page of the docs asks its reader to save."""
    return dict(re.findall(r"(?s)Save it as `([^`]+)`:\n\n```python\n(.*?)```", (ROOT / page).read_text()))


def register_plugins():
    """The walkthrough's objective `focal` and branch `squared`."""
    for name, code in files_in("docs/walkthrough-extend.md").items():
        exec(compile(code, name, "exec"), {})
