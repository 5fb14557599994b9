"""`--new`: removing what runs have written in a folder, and nothing else."""

import contextlib
import os
import re
import sys

from gpt_mesh import files
from gpt_mesh.config import Config
from gpt_mesh.errors import InputError
from gpt_mesh.mesh.cluster import process_place
from gpt_mesh.training.lock import locked

_EVENTS = r"events\.out\.tfevents\.[^/]+"
# Paths inside model_path: ours first, then gpt-neo's.
_WRITTEN = re.compile(
    "|".join(
        [
            r"checkpoint-\d{8,10}(\.damaged\d*)?/(checkpoint\.json|tokenizer(_config)?\.json|(tensors|part-)[^/]+)",
            r"metrics\.jsonl|run\.json|loss\.svg|wandb_id",
            r"plugins/profile/[^/]+/[^/]+\.xplane\.pb",
            r"model\.ckpt-\d+(\.index|\.meta|\.data-\d+-of-\d+)|checkpoint|graph\.pbtxt",
            rf"((eval|eval_\w+|config)/)?{_EVENTS}",
        ]
    )
)
_SEARCHED = re.compile(r"checkpoint-[^/]+|plugins(/profile(/[^/]+)?)?|eval(_\w+)?|config")


def clear_folder(config: Config) -> None:
    folder, origin = config.model_path, config.run.init_from
    doomed = _written(folder, "")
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


def _written(folder: str, inside: str) -> list[str]:
    found = []
    for entry in files.list_dir(files.join(folder, inside)):
        name, path = inside + entry, files.join(folder, inside + entry)
        if not files.is_dir(path):
            found += [name] if _WRITTEN.fullmatch(name) else []
        elif _SEARCHED.fullmatch(name):
            if os.path.islink(path):
                raise InputError(f"--new: {path} is a link to another folder. Remove the link yourself.")
            found += _written(folder, f"{name}/")
    return found


def _resolved(path: str) -> str:
    return path.rstrip("/") if files.is_url(path) else os.path.realpath(os.path.expanduser(path))
