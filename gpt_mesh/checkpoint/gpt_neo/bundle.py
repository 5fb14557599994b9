"""Checkpoints that gpt-neo wrote: TF1 bundles of whole tensors, with no config. They are only ever read."""

import functools
import math
import os
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpt_mesh import files
from gpt_mesh.checkpoint import native
from gpt_mesh.checkpoint.gpt_neo import names
from gpt_mesh.checkpoint.gpt_neo.slots import place_of
from gpt_mesh.checkpoint.gpt_neo.tokenizer import tokenizer_of
from gpt_mesh.checkpoint.source import DamagedError, Progress, Source
from gpt_mesh.config import Config, ModelSettings, limits
from gpt_mesh.console import note
from gpt_mesh.errors import InputError
from gpt_mesh.host import runtime

FILE_NAME = re.compile(r"(model\.ckpt-(\d+))(\.index|\.meta|\.data-\d+-of-\d+)?")

_Shapes = dict[str, list[int]]


def open_model(model: str, config_file: str | None, fallback: Config | None = None) -> Source | None:
    """None if `model` is not one of gpt-neo's folders or checkpoints. `fallback` serves where no file describes it."""
    folder, name = os.path.split(model)
    if (match := FILE_NAME.fullmatch(name)) and files.exists(files.join(folder, f"{match[1]}.index")):
        prefix: str | None = files.join(folder, match[1])
    elif any(map(native.is_complete, native.checkpoint_folders(model))):
        return None  # A run has gone on in this folder.
    else:
        folder, prefix = model, _newest_prefix(model)
    if prefix is None:
        return None
    if not config_file and files.exists(files.join(folder, "config.json")):
        config_file = files.join(folder, "config.json")
        files.refuse_special(config_file)
    config = Config.load(config_file) if config_file else fallback
    if config is None:
        raise InputError(
            f"{model}: is a gpt-neo checkpoint, which does not describe its model. Give the config that it was "
            f"trained with: as --config FILE, or copied to {files.join(folder, 'config.json')}."
        )
    # gpt-neo's working folder holds configs/, and often the run's folder too.
    around = [os.path.dirname(config_file or ""), folder]
    working = ["", *(os.path.dirname(os.path.abspath(path)) for path in around if not files.is_url(path))]
    return _opened(prefix, config, os.path.basename(os.path.abspath(folder)), working)


def newest_in(model_path: str, config: Config) -> Source | None:
    """The checkpoint that a run with this config resumes from in place, if there is one."""
    prefix = _newest_prefix(model_path)
    return _opened(prefix, config, config.name, [""]) if prefix else None


@dataclass(kw_only=True)
class NeoCheckpoint(Source):
    dtypes: dict[str, Any]
    shapes: _Shapes
    _last: tuple[str, np.ndarray] | None = field(default=None, repr=False)

    def has(self, name: str) -> bool:
        is_stored = place_of(name, self.shapes).tensor in self.shapes
        # Only a run that resumes asks. Without beta1, gpt-neo had no momentum, where our default has one.
        if name.endswith("/adafactor_m") and not is_stored and any("_slot_v" in key for key in self.shapes):
            raise InputError(f"{self.path}: its Adafactor kept no momentum. To resume it, set beta1=0.")
        return is_stored

    def read(self, name: str, shape: tuple[int, ...], region: tuple[slice, ...]) -> Any:
        # The devices ask for their parts of one tensor in turn, and it is stored whole.
        if self._last is None or self._last[0] != name:
            stored, averaged = place_of(name, self.shapes)
            whole = np.asarray(native.read_bundle(self.path, stored, dtype=self.dtypes[stored]))
            if averaged is not None and whole.ndim == 2:
                whole = whole.mean(averaged, np.float64)
            if whole.size != math.prod(shape):  # Only the weights' shapes were checked, not the optimizer's.
                raise DamagedError(f"{self.path}: is damaged; {stored} has the shape {self.shapes[stored]}.")
            self._last = name, (whole.T if name.startswith(names.TRANSPOSED) else whole).reshape(shape)
        return np.asarray(self._last[1][region], np.float32)


def _newest_prefix(folder: str) -> str | None:
    """The one that TensorFlow's `checkpoint` file names, which users edit to roll back; else the latest."""
    matches = map(FILE_NAME.fullmatch, files.list_dir(folder))
    steps = {match[1]: int(match[2]) for match in matches if match and match[3] == ".index"}
    if not steps:
        return None
    state = files.join(folder, "checkpoint")
    text = files.read_limited(state, limits.SETTINGS_BYTES).decode("latin-1") if files.is_file(state) else ""
    named = re.search(r'^model_checkpoint_path:\s*".*?(model\.ckpt-\d+)"', text, re.MULTILINE)
    return files.join(folder, named[1] if named and named[1] in steps else max(steps, key=steps.__getitem__))


def _opened(prefix: str, config: Config, name: str, working_folders: list[str]) -> Source:
    native.refuse_special(prefix)
    tf = runtime.tensorflow()
    try:
        with runtime.muted_stderr(), native.literal(prefix) as plain:
            reader = tf.train.load_checkpoint(plain)
            shapes = reader.get_variable_to_shape_map()
            step = int(reader.get_tensor("global_step")) if "global_step" in shapes else None
    except (tf.errors.OpError, ValueError, RuntimeError, IndexError, TypeError, OverflowError) as error:
        reason = str(getattr(error, "message", error)).strip().splitlines()[0]
        raise DamagedError(f"{prefix}: is damaged, or not all of its files are here ({reason}).") from None
    step = int(prefix.rpartition("-")[2]) if step is None else step
    dtypes = reader.get_variable_to_dtype_map()
    if len(shapes.get("gpt2/wte", [])) != 2:
        raise InputError(
            f"{prefix}: is a TensorFlow checkpoint, but not gpt-neo's: it has no matrix gpt2/wte."
        )
    if step < 0 or not all(dtype.is_floating for key, dtype in dtypes.items() if key.startswith("gpt2/")):
        raise DamagedError(f"{prefix}: is damaged; its step is negative, or a weight is not a float.")
    if config.model.n_vocab is None:
        config = config.replace(n_vocab=shapes["gpt2/wte"][0])
    if problem := _mismatch(config.model, {key: x for key, x in shapes.items() if names.is_weight(key)}):
        raise InputError(f"{prefix}: {problem}")
    if config.model.activation_function != "gelu":
        _warn_of_activation(prefix, config.model.activation_function)
    sequences = step * config.batch_size
    return NeoCheckpoint(
        path=prefix,
        name=name,
        settings=config.given,
        tokenizer=None if config.data.tokenizer else tokenizer_of(config, working_folders),
        progress=Progress(step, sequences, sequences * config.model.n_ctx),
        dtypes=dtypes,
        shapes=shapes,
    )


def _mismatch(model: ModelSettings, stored: _Shapes) -> str | None:
    """Why these tensors are not this model's. One that is left over counts, or part of a model would load."""
    from gpt_mesh.model import parameters_of

    if model.moe_layers or any("/moe/" in name or "gating" in name for name in stored):
        return "moe_layers: gpt-neo's mixtures of experts dropped tokens, and their checkpoints cannot be loaded."
    fix = "Use the config that it was trained with; for a new run, set model_path to another folder."
    layers = {match[1] for name in stored if (match := re.match(r"gpt2/h(\d+)/", name))}
    found = {
        "architecture": ("gpt_neo", model.architecture),
        "n_vocab": (stored["gpt2/wte"][0], model.n_vocab),
        "n_embd": (stored["gpt2/wte"][-1], model.n_embd),
        "n_layer": (len(layers) or model.n_layer, model.n_layer),
        "n_ctx": ((stored.get("gpt2/wpe") or [model.positions])[0], model.positions),
    }
    for key, (there, here) in found.items():
        if there != here:
            return f"its {key} is {there}, and this config's {here}. {fix}"
    wanted = {names.stored_name(name) or name: p.shape for name, p in parameters_of(model).items()}
    if odd := sorted(stored.keys() - wanted.keys()) or sorted(wanted.keys() - stored.keys()):
        cause = names.key_behind(odd[0])
        what = f"holds {odd[0]}, which this config lacks" if odd[0] in stored else f"lacks {odd[0]}"
        return f"{what}{f'; check {cause}' if cause else ''}. {fix}"
    for name, shape in wanted.items():
        if math.prod(shape) != math.prod(stored[name]):
            return f"its {name} has the shape {stored[name]}, and this config's {list(shape)}. {fix}"
    return None


@functools.cache
def _warn_of_activation(prefix: str, activation: str) -> None:
    note(
        f"{prefix}: using the activation {activation}. gpt-neo read only activation_fn; if its config had "
        "no such key, these weights were trained with gelu, and activation_function must say so."
    )
