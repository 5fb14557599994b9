"""Weights & Biases, which is an extra."""

import json
import os
import uuid
from typing import Any

from gpt_mesh import files
from gpt_mesh.config import Config
from gpt_mesh.errors import InputError
from gpt_mesh.training.hooks.observer import Observer

ID_FILE = "wandb_id"


class WeightsAndBiases(Observer):
    """A folder keeps one id, so a resumed run goes on in the same chart."""

    def __init__(self, config: Config) -> None:
        try:
            import wandb
        except ImportError:
            raise InputError(
                "wandb_project: needs Weights & Biases. Install it with: pip install wandb"
            ) from None
        folder, project = config.model_path, config.watching.wandb_project
        path = files.join(folder, ID_FILE)
        if not files.exists(path):
            files.write_bytes(path, uuid.uuid4().hex[:12].encode())
        try:
            self._run = wandb.init(
                project=project,
                id=files.read_bytes(path).decode().strip(),
                name=os.path.basename(folder.rstrip("/")),
                resume="allow",
                dir=None if files.is_url(folder) else folder,
                config=json.loads(json.dumps(dict(config), default=vars)),
            )
        except wandb.Error as error:
            raise InputError(
                f"wandb_project: cannot log to {project} ({error}). Run `wandb login`, or set WANDB_MODE=offline."
            ) from None
        # Its own counter cannot go back, as ours does when a run dies between checkpoints.
        self._run.define_metric("*", step_metric="step")

    def after_step(self, metrics: dict[str, Any]) -> None:
        self._run.log(dict(metrics))

    def end(self) -> None:
        self._run.finish()
