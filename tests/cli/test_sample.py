import io
import json
from pathlib import Path

import pytest
from support import command, random_input_fn, small

from gpt_mesh import Estimator
from gpt_mesh.documents.prompt_files import read_prompts


@pytest.fixture(scope="module")
def estimator(tmp_path_factory):
    return Estimator(small(model_path=tmp_path_factory.mktemp("run"))).train(random_input_fn)


def test_json_has_a_line_for_each_sample_of_each_prompt_and_prompt_file(estimator, capsys):
    Path("a.txt").write_bytes("né\r\nb\nc".encode("utf-8-sig"))
    Path("b.txt").write_bytes("é".encode("utf-16"))
    flags = "--prompt x --prompt-file a.txt --prompt_file b.txt --num-samples 2 --max_new_tokens 5 --top-k 9 --seed 3"
    status, out, _ = command(capsys, "sample", estimator.config.model_path, *flags.split(), "--json")
    expected = estimator.predict(["x", "né\nb\nc", "é"], num_samples=2, max_new_tokens=5, top_k=9, seed=3)
    assert (status, [json.loads(line) for line in out.splitlines()]) == (0, expected)


def test_the_interactive_prompt_streams_an_answer_to_each_line(estimator, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("one\ntwo\n"))
    status, out, _ = command(
        capsys, "sample", estimator.config.model_path, "--interactive", "--max-new-tokens", 9
    )
    results = estimator.predict(["one", "two"], max_new_tokens=9)
    assert (status, out) == (0, "".join(f"{result['prompt']}{result['text']}\n" for result in results))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt-file", "absent.txt"], "absent.txt: the prompt file cannot be read"),
        (["--prompt-file", "picture.png"], "picture.png: the prompt file is not text"),
        (["--prompts", "absent.txt"], "absent.txt: no such file"),
        (["--system", "a"], "Add --chat"),
        (["--chat", "--prompt", "a"], "Add chat_template=chatml"),
        (["--chat", "--prompt", "a", "chat_template=chatlm"], '"chatlm" is not a file'),
        (["--top-p", "2"], "top_p: must be at most 1"),
        (["n_layer=5"], "n_layer: is 1 in"),
    ],
)
def test_bad_input_exits_with_2_and_prints_no_text(estimator, capsys, arguments, message):
    Path("picture.png").write_bytes(bytes(range(256)))
    status, out, error = command(capsys, "sample", estimator.config.model_path, *arguments)
    assert (status, out) == (2, "") and message in error


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "né\r\n\r\n b \r\n".encode("utf-16")),
        ("a.jsonl", '{"prompt": "né", "completion": "c"}\n{"text": " b "}'.encode()),
        ("a.csv", "id;Prompt\n1;né\n2; b \n".encode()),
    ],
    ids=["text", "json", "csv"],
)
def test_a_file_has_a_prompt_in_each_line_or_record(name, content):
    Path(name).write_bytes(content)
    assert read_prompts(name) == ["né", " b "]


def test_a_file_of_prompts_is_answered_in_order_with_the_systems_message(estimator, capsys):
    Path("a.txt").write_text("a\nb\nc\n")
    flags = "--prompts a.txt --chat --system S --max-new-tokens 2 --json chat_template=chatml predict_batch_size=1"
    status, out, _ = command(capsys, "sample", estimator.config.model_path, *flags.split())
    expected = [[{"role": "system", "content": "S"}, {"role": "user", "content": text}] for text in "abc"]
    assert (status, [json.loads(line)["prompt"] for line in out.splitlines()]) == (0, expected)
