"""`--new`: removing what runs have written in a folder, and nothing else."""

import contextlib
import os
import re
import sys

from gpt_mesh import files
from gpt_mesh.config import Config, limits
from gpt_mesh.errors import InputError
from gpt_mesh.mesh.cluster import process_place
from gpt_mesh.training.lock import locked

_EVENTS = r"events\.out\.tfevents\.[^/]+"
# Paths inside model_path that can only be a run's: ours, and gpt-neo's.
_OURS = (
    r"checkpoint-\d{8,10}(\.(damaged|diverged)\d*)?/"
    r"(checkpoint\.json|tokenizer(_config)?\.json|(tensors|frozen|part)[.-][^/]+)"
)
_THEIRS = r"model\.ckpt-\d+(\.index|\.meta|\.data-\d+-of-\d+)"
# Other programs use these names too, so they count only beside a run of that kind.
_BESIDE_OURS = (
    rf"metrics\.jsonl(\.old\d*)?|run\.json|loss\.svg|wandb_id|{_EVENTS}|"
    r"plugins/profile/[^/]+/[^/]+\.xplane\.pb"
)
_BESIDE_THEIRS = rf"checkpoint|graph\.pbtxt|((eval|eval_\w+|config)/)?{_EVENTS}"
_SEARCHED = re.compile(r"checkpoint-[^/]+|plugins(/profile(/[^/]+)?)?|eval(_\w+)?|config")


def clear_folder(config: Config) -> None:
    folder, origin = config.model_path, config.run.init_from
    doomed = _written(folder)
    if not doomed:
        return
    if process_place()[1] > 1:
        raise InputError(
            "--new: several processes cannot agree on an answer. Set model_path to a new folder."
        )
    if origin and f"{_resolved(origin)}/".startswith(f"{_resolved(folder)}/"):
        raise InputError(f"--new: would remove init_from, {origin}. Set model_path to a new folder instead.")
    question = f"Remove the {len(doomed)} checkpoint and log files in {folder}? Other files stay. [y/n] "
    print(question, end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise InputError("--new: the answer was not y, so nothing was removed. To resume, drop the flag.")
    with locked(folder):
        # Markers go first, so that an interruption leaves no checkpoint that looks whole.
        for name in sorted(doomed, key=lambda name: not name.endswith(("checkpoint.json", ".index"))):
            files.remove(files.join(folder, name))
            while (name := os.path.dirname(name)) and not files.list_dir(files.join(folder, name)):
                with contextlib.suppress(OSError):  # A bucket's folder vanishes with its last file.
                    files.remove(files.join(folder, name))


def _written(folder: str) -> list[str]:
    names, record = _listed(folder, ""), files.join(folder, "run.json")

    def matching(pattern: str) -> list[str]:
        return [name for name in names if re.fullmatch(pattern, name)]

    ours, theirs = matching(_OURS), matching(_THEIRS)
    if ours or (
        "run.json" in names and b'"data_fingerprint"' in files.read_limited(record, limits.SETTINGS_BYTES)
    ):
        ours += matching(_BESIDE_OURS)
    return sorted({*ours, *theirs, *(matching(_BESIDE_THEIRS) if theirs else [])})


def _listed(folder: str, inside: str) -> list[str]:
    found = []
    for entry in files.list_dir(files.join(folder, inside)):
        name, path = inside + entry, files.join(folder, inside + entry)
        if not files.is_dir(path):
            found.append(name)
        elif _SEARCHED.fullmatch(name):
            if os.path.islink(path):
                raise InputError(f"--new: {path} is a link to another folder. Remove the link yourself.")
            found += _listed(folder, f"{name}/")
    return found


def _resolved(path: str) -> str:
    return path.rstrip("/") if files.is_url(path) else os.path.realpath(os.path.expanduser(path))
