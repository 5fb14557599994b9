"""The docs' own examples. All are checked, and the main pages' run, on tiny stand-ins of their models and data."""

import ast
import io
import json
import re
import shlex
from pathlib import Path

import pytest
from support import ROOT, command, files_in
from vocabularies import turns, write_records

from gpt_mesh import Config, Estimator
from gpt_mesh.cli import main
from gpt_mesh.config.config import FIELDS
from gpt_mesh.documents.examples import read_examples
from gpt_mesh.documents.inputs import find_inputs
from gpt_mesh.documents.reading import Reading, ReadOptions, Tally

PAGES = [
    str(path.relative_to(ROOT)) for folder in (ROOT, ROOT / "docs") for path in sorted(folder.glob("*.md"))
]
TINY = {"n_layer": 1, "n_head": 4, "n_embd": 32, "tokenizer": "bytes"}
# What an example may name, and what stands in for it.
STAND_INS = {
    r"hf:HuggingFaceTB/SmolLM2-135M(-Instruct)?|hf:EleutherAI/pythia-70m": "llama",
    r"(hf:)?openai-community/gpt2": "gpt",
    r"n_ctx=8192": "n_ctx=256",
    r"(train_steps|steps_per_eval)=\d+": r"\1=2",
    r"train_epochs=\d+": "train_epochs=0.5",
    r"range\(100\)": "range(6)",
    r"(reward=number\S*)": r"\1 train_steps=2 rollouts=2 rollout_tokens=4",
}


def blocks(page):
    """Each with its language."""
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"))


def commands(block):
    lines = block.replace("\\\n", " ").splitlines()
    found = (re.match(r"\s*(?:\$ |(?:mpirun|srun) .* )?gpt-mesh (.*)", line) for line in lines)
    words = [shlex.split(match[1].partition(" > ")[0], comments=True) for match in found if match]
    return [one for one in words if not any("|" in word and "<|" not in word for word in one)]


def anchors(path):
    text = re.sub(r"(?ms)^```.*?^```", "", path.read_text(encoding="utf-8"))
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", text)
    }


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    text = re.sub(r"(?ms)^```.*?^```|`[^`\n]*`", "", (ROOT / page).read_text(encoding="utf-8"))
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists() and (not anchor or anchor in anchors(path)), f"{target}#{anchor}"


@pytest.mark.parametrize("page", PAGES)
def test_every_example_has_flags_and_keys_that_exist(page, capsys, monkeypatch):
    monkeypatch.setattr(main, "load_plugins", lambda arguments: None)
    for name, (summary, add, _) in main._COMMANDS.items():
        monkeypatch.setitem(main._COMMANDS, name, (summary, add, lambda arguments: None))
    for language, block in blocks(page):
        if language == "python":
            ast.parse(block)
        for words in commands(block):
            assert command(capsys, *words)[::2] == (0, "")
            keys = {match[1] for word in words if (match := re.match(r"([a-z_0-9]+)(\.\w+)?=", word))}
            assert keys <= FIELDS.keys()


def test_each_style_of_record_is_read_with_all_of_its_texts():
    records = re.findall(r"(?m)^\|[^|]+\| `(\{.*\})` \|$", (ROOT / "docs/records.md").read_text())
    assert len(records) == 7
    for number, record in enumerate(records):
        path = write_records(f"{number}.jsonl", [json.loads(record)])
        ((example, _),) = read_examples(find_inputs([path], Tally()), Reading(ReadOptions()))
        texts = re.findall(r'"(?!role|from)\w+": "([^"]*)"', record)
        assert texts and all(text in json.dumps(example) for text in texts)


@pytest.fixture
def stand_ins():
    """The files that the examples name. `./configs/tiny.json` comes before the shipped one."""
    Path("configs").mkdir()
    tiny = json.loads((ROOT / "configs/tiny.json").read_text())
    modern = json.loads((ROOT / "configs/tiny_modern.json").read_text())
    small = {"n_ctx": 32, "train_steps": 2, "warmup_steps": 0, "eval_steps": 1, "precision": "float32"}
    Path("configs/tiny.json").write_text(json.dumps(tiny | TINY | small))
    Path("configs/tiny_modern.json").write_text(json.dumps(modern | TINY | small))
    Estimator(Config(TINY | {"architecture": "gpt2", "n_ctx": 128})).export("gpt")
    Estimator(Config(TINY | {"architecture": "llama", "n_ctx": 128, "chat_template": "chatml"})).export(
        "llama"
    )
    for model in "gpt", "llama":
        settings = json.loads((path := Path(model, "generation_config.json")).read_text())
        path.write_text(json.dumps(settings | {"max_new_tokens": 4}))
    Path("corpus").mkdir()
    for name in "book.txt", "my.txt", "questions.txt", "corpus/a.txt":
        lines = 2 if name == "questions.txt" else 200
        Path(name).write_text("".join(f"To be {n}, or not to be {n % 7}.\n" for n in range(lines)))
    write_records("chats.jsonl", [{"messages": turns(f"{n}?", f"{n % 7}.")} for n in range(20)])
    write_records("problems.jsonl", [{"question": f"{n} + 1?", "answer": f"{n + 1}"} for n in range(20)])
    write_records(
        "pairs.jsonl", [{"prompt": f"{n}?", "chosen": f"{n}.", "rejected": "No."} for n in range(20)]
    )
    Path("tickets.csv").write_text(
        "ticket,reply\n" + "".join(f"Is {n} odd?,{n % 2 == 1}\n" for n in range(20))
    )


# Each page, and a command that makes what it takes for granted.
WALKTHROUGHS = {
    "README.md": None,
    **dict.fromkeys(f"docs/{name}.md" for name in ("python", "finetuning", "records", "lora", "chat")),
    **dict.fromkeys(f"docs/walkthrough-{name}.md" for name in ("pretrain", "tune", "extend")),
    **dict.fromkeys(f"docs/{name}.md" for name in ("watching", "objectives")),
    **dict.fromkeys(f"docs/{name}.md" for name in ("preferences", "rewards", "layers")),
    "docs/sampling.md": "train tiny",
    "docs/distillation.md": "train tiny n_ctx=64",
    "docs/pretrained.md": "export gpt --format saved_model --output-dir out",
}
# These need a download, an account or hours, or never end.
TOO_LARGE = re.compile(r"(train|tokenize) .*(gpt2_small|fineweb|wandb)|serve ")


@pytest.mark.parametrize(("page", "before"), WALKTHROUGHS.items())
def test_a_pages_examples_run_from_top_to_bottom(page, before, stand_ins, capsys, monkeypatch):
    assert not before or command(capsys, *before.split())[0] == 0
    names, ran = {"estimator": Estimator.load("llama")}, 0
    monkeypatch.syspath_prepend(".")
    for name, code in files_in(page).items():
        Path(name).write_text(code)
    for language, block in blocks(page):
        for pattern, stand_in in STAND_INS.items():
            block = re.sub(pattern, stand_in, block)
        if language == "python" and block not in files_in(page).values():
            exec(block, names)
            ran += 1
        for words in commands(block):
            if not TOO_LARGE.match(shlex.join(words)):
                monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
                status, _, notes = command(capsys, *words)
                assert status == 0, f"{words}: {notes}"
                ran += 1
    assert ran > 1
