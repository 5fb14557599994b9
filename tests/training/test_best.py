"""A run that overfits: its best checkpoint, and stopping early."""

import contextlib
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, command, metrics_of, small

from gpt_mesh import Estimator, InputError
from gpt_mesh.checkpoint import lookup, native
from gpt_mesh.checkpoint.native.retention import Retention


@pytest.fixture(scope="module")
def overfitted(tmp_path_factory):
    """The config, and what the run said. The held-out text has the same letters in another order."""
    folder = tmp_path_factory.mktemp("overfitted")
    (folder / "train.txt").write_text("abcdefgh" * 100)
    (folder / "held.txt").write_text("".join(np.random.default_rng(0).choice(list("abcdefgh"), 100)))
    config = small(
        **{
            "model_path": folder / "run",
            "datasets": folder / "train.txt",
            "eval_datasets": folder / "held.txt",
        },
        **{"train_steps": 200, "steps_per_eval": 3, "early_stopping": 4, "keep_checkpoints": 1},
    )
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stderr(io.StringIO()) as err:
        patch.setenv("GPT_MESH_CACHE", str(folder / "cache"))
        Estimator(config).train()
    return config, err.getvalue()


def lowest(config):
    """The held-out loss, the step and the folder of the best evaluation, from the log."""
    lines = [line for line in metrics_of(config.model_path) if "eval_loss" in line]
    loss, step = min((line["eval_loss"], line["step"]) for line in lines)
    return loss, step, f"{config.model_path}/checkpoint-{step:08d}"


def test_the_best_is_saved_and_named_and_the_run_stops_so_many_evaluations_later(overfitted, capsys):
    config, err = overfitted
    (loss, step, best), last_step = lowest(config), len(metrics_of(config.model_path))
    assert 3 < step == last_step - 4 * 3
    last = f"{config.model_path}/checkpoint-{last_step:08d}"
    assert sorted(map(str, Path(config.model_path).glob("checkpoint-*"))) == [best, last]
    assert "Stopped early" in err and f"Last: {last}. Best: {best}, with a held-out loss of {loss:.4f}" in err
    described = json.loads(command(capsys, "inspect", config.model_path, "--json")[1])
    assert [described[key] for key in ("checkpoint", "best_checkpoint", "best_eval_loss")] == [
        last,
        best,
        loss,
    ]
    Estimator(config).train()
    assert f"at step {last_step} already. To train on, raise early_stopping" in capsys.readouterr().err


def test_a_resumed_run_remembers_its_best_and_its_patience(overfitted):
    shutil.copytree(overfitted[0].model_path, "run")
    config = overfitted[0].replace(model_path="run", early_stopping=5)
    Estimator(config).train()
    _, step, best = lowest(config)
    assert len(metrics_of("run")) == step + 5 * 3 and len(list(Path("run").glob("checkpoint-*"))) == 2
    assert lookup.open_best("run").path == best


def test_commands_say_which_checkpoint_they_took_and_take_the_best(overfitted, capsys):
    run, (loss, step, best) = overfitted[0].model_path, lowest(overfitted[0])
    _, out, err = command(capsys, "eval", run, "--best", "--json")
    assert json.loads(out)["loss"] == pytest.approx(loss, abs=1e-5) and f"Using {best}, the best" in err
    _, _, err = command(capsys, "export", run, "--output-dir", "last")
    assert f"the last checkpoint. For the best, of step {step}, add --best" in err
    command(capsys, "export", run, "--best", "--output-dir", "flag")
    Estimator.load(run, best=True).export("keyword")
    Estimator.load(best).export("path")
    last, *bests = (
        Path(name, "model.safetensors").read_bytes() for name in ("last", "flag", "keyword", "path")
    )
    assert len(set(bests)) == 1 and last not in bests
    status, _, err = command(capsys, "sample", best, "--best")
    assert status == 2 and "not a run's folder" in err


def test_a_run_that_was_never_evaluated_has_no_best(one_device):
    with pytest.raises(InputError, match=r"--best: no checkpoint .* has a held-out loss"):
        Estimator.load(one_device.run().config.model_path, best=True)


def test_the_best_of_an_earlier_releases_run_is_found_among_its_checkpoints():
    original = ROOT / "tests/released/v1/run/checkpoint-00000002"
    for step, loss in (1, 3.0), (2, float("nan")), (3, 2.0), (4, 2.5), (5, None):
        folder = shutil.copytree(original, f"run/checkpoint-{step:08d}")
        manifest = json.loads((original / "checkpoint.json").read_text())
        manifest["progress"] |= {"step": step, "eval_loss": loss}
        Path(folder, "checkpoint.json").write_text(
            json.dumps(manifest | {"checksum": native.checksum(manifest)})
        )
    assert lookup.open_best("run").progress.step == 3


@pytest.mark.parametrize(("keep", "kept"), [(2, [10, 20, 25]), (0, [5, 10, 20, 25])])
def test_a_checkpoint_that_was_only_the_best_displaces_no_other_and_goes_once_it_is_beaten(keep, kept):
    retention, best = Retention("run", keep), None
    for step, only_best in (5, False), (10, False), (13, True), (16, True), (20, False), (25, True):
        Path(native.folder_of("run", step)).mkdir(parents=True)
        best = step if only_best else best
        retention.add(step, only_best)
        retention.prune(best)
    assert native.checkpoint_steps("run") == kept
