import json
from pathlib import Path

import pytest
from support import command, metrics_of, small

from gpt_mesh import Estimator


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("work")
    (folder / "text.txt").write_text("".join(f"Line {n} of the text.\n" for n in range(100)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPT_MESH_CACHE", str(folder / "cache"))
        Estimator(small(model_path=folder / "run", datasets=folder / "text.txt")).train()
    return folder / "run"


def evaluated(capsys, *arguments):
    status, out, error = command(capsys, "eval", *arguments, "--json")
    assert status == 0, error
    return json.loads(out)


def test_a_run_and_its_export_have_the_loss_that_training_logged(run, capsys):
    result = evaluated(capsys, run)
    assert result["loss"] == pytest.approx(metrics_of(run)[-1]["eval_loss"], abs=1e-5)
    assert command(capsys, "export", run, "--format", "hf", "--output-dir", "out")[0] == 0
    assert evaluated(capsys, "out", f"datasets={run.parent / 'text.txt'}") == pytest.approx(result)
    status, _, error = command(capsys, "export", run, "--output-dir", "out")
    assert status == 2 and "--overwrite" in error
    assert command(capsys, "export", "out", "--output-dir", "out", "--overwrite")[0] == 0
    assert evaluated(capsys, "out", f"datasets={run.parent / 'text.txt'}") == pytest.approx(result)


def test_data_limit_and_stride_choose_what_is_scored(run, capsys):
    Path("items.jsonl").write_text('{"text": "of the text"}\n' * 3)
    result = evaluated(capsys, run, "--task", "lambada", "--data", "items.jsonl", "--limit", 2)
    assert (result["task"], result["examples"], result["tokens"]) == ("lambada", 2, 10)
    status, out, _ = command(
        capsys, "eval", run, "--data", run.parent / "text.txt", "--stride", 4, "--limit", 3
    )
    assert (
        status == 0
        and "slide by 4" in out
        and ["tokens", "24"] in [line.split() for line in out.splitlines()]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["eval", "RUN", "--data", "absent.txt"], "absent.txt"),
        (["eval", "RUN", "--task", "hellaswag", "--data", "."], "is not a file"),
        (["eval", "RUN", "eval_tasks=squad"], "eval_tasks"),
        (["eval", "openai-community/gpt2"], "hf:NAME"),
        (["eval", "hf:../folder"], "is not a hub name"),
        (["export", "RUN", "--format", "onnx", "--output-dir", "out"], "saved_model"),
        (["export", "RUN"], "--output-dir"),
    ],
)
def test_bad_input_exits_with_2_and_names_the_fix(run, capsys, arguments, message):
    status, out, error = command(capsys, *(run if item == "RUN" else item for item in arguments))
    assert (status, out) == (2, "") and message in error
