"""Neither a save nor a resume grows with the run's history. Calls and bytes are counted, not seconds."""

import itertools
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from support import random_input_fn

from gpt_mesh import Estimator, Hook, files
from gpt_mesh.checkpoint import native
from gpt_mesh.checkpoint.source import Progress
from gpt_mesh.training import history


def lines(first, last):
    line = b'{"step": %d, "loss": 2.5, "grad_norm": 1.0, "lr": 0.001, "tokens_per_second": 12345.678901234}\n'
    return b"".join(line % step for step in range(first, last + 1))


def test_a_save_and_a_resume_touch_no_more_files_among_2000_checkpoints_than_among_20(
    one_device, monkeypatch
):
    touched = []

    class Marks(Hook):
        def begin(self, estimator):
            self.resume = len(touched)

    for name in "stat", "lstat", "listdir", "scandir":
        usual = getattr(os, name)
        monkeypatch.setattr(
            os,
            name,
            lambda *given, usual=usual, **named: touched.extend(inside(given)) or usual(*given, **named),
        )

    def inside(given):
        return [path for path in given if str(path).startswith("kept-")]

    costs = []
    for count in 20, 2000:
        config = one_device.copy(f"kept-{count}").replace(keep_checkpoints=count, steps_per_checkpoint=1)
        newest = Path(config.model_path, "checkpoint-00000003")
        for step in range(count - 1):
            shutil.copytree(newest, newest.with_name(f"checkpoint-{step + 4:08d}"), copy_function=os.link)
        renumber(newest.with_name(f"checkpoint-{count + 2:08d}"), count + 2)
        touched.clear()
        Estimator(config).train(random_input_fn, max_steps=count + 4, hooks=[marks := Marks()])
        costs.append((marks.resume, len(touched) - marks.resume))
        assert len(list(newest.parent.glob("checkpoint-*"))) == count and not newest.exists()
    assert all(0 < many <= 2 * few for few, many in zip(*costs, strict=True)), costs


def renumber(folder, step):
    marker = folder / "checkpoint.json"
    manifest = json.loads(marker.read_text())
    manifest["progress"]["step"] = step
    marker.unlink()
    marker.write_text(json.dumps(manifest | {"checksum": native.checksum(manifest)}))


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of a process's bytes")
def test_a_resume_moves_no_more_bytes_with_a_million_lines_of_metrics_than_with_a_hundredth(one_device):
    def moved():
        counts = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
        return int(counts["rchar"]) + int(counts["wchar"])

    costs = []
    for count in 10**4, 10**6:
        config = one_device.copy(f"run-of-{count}")
        folder = Path(config.model_path)
        renumber((folder / "checkpoint-00000003").rename(folder / f"checkpoint-{count:08d}"), count)
        (folder / "metrics.jsonl").write_bytes(lines(1, count + 50))
        before = moved()
        Estimator(config).train(random_input_fn, max_steps=count + 1)
        costs.append(moved() - before)
        assert (folder / "metrics.jsonl").read_bytes().count(b"\n") == count + 1
    assert costs[1] <= 2 * costs[0], costs


@pytest.mark.parametrize("path", ["metrics.jsonl", "ram://history/metrics.jsonl"])
@pytest.mark.parametrize("step", [0, 1, 1500, 3000])
def test_the_log_is_cut_after_the_saved_step_whatever_follows(path, step):
    files.write_bytes(path, lines(1, 3000) + b"\0" * 200_000 + b'\n{"step": 1, "lo')
    history.drop_after(path, step)
    assert files.read_bytes(path) == lines(1, step)


def test_a_long_runs_plot_spans_all_its_steps_and_keeps_its_evaluations():
    Path("metrics.jsonl").write_bytes(lines(1, 100_000))
    points = history.outline("metrics.jsonl", Progress(step=100_000, evaluations=((777, 3.0), (99_001, 2.0))))
    steps = [point["step"] for point in points]
    assert (steps[0], steps[-1]) == (1, 100_000) and len(steps) < 20_000
    assert max(later - earlier for earlier, later in itertools.pairwise(steps)) < 500
    assert [(p["step"], p["eval_loss"]) for p in points if "eval_loss" in p] == [(777, 3.0), (99_001, 2.0)]
