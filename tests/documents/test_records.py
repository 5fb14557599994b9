"""Which columns of a record are read as what, in every format."""

import gzip
import json
import re
import shutil
from pathlib import Path

import datasets
import pyarrow
import pytest
from documents.corpus_files import RECORD_FILES, arrow, examples, read, records_as

from gpt_mesh.config.run import DataSettings
from gpt_mesh.documents.conversations import Conversation, Pair
from gpt_mesh.documents.examples import holds_examples
from gpt_mesh.documents.inputs import find_inputs
from gpt_mesh.documents.prompt_files import read_prompts
from gpt_mesh.documents.reading import ReadOptions, Tally
from gpt_mesh.errors import InputError

SYSTEM, USER, REPLY = ({"role": role, "content": role[0]} for role in ("system", "user", "assistant"))
PAIR, CHAT = {"prompt": "u", "completion": "a"}, {"messages": [USER, REPLY]}


@pytest.fixture(params=RECORD_FILES)
def saved(request):
    def save(*records):
        Path(request.param).write_bytes(records_as(request.param, records))
        return request.param

    return save


def asked(question, answer="a"):
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return Conversation(messages, None, Pair(question, answer))


def counts(lines):
    return [line.partition(" (first")[0].removeprefix("Skipped ") for line in lines if "notes" not in line]


def are_examples(name, **columns):
    return holds_examples(find_inputs([name], Tally()), ReadOptions.of(DataSettings(columns=columns)))


WITH_SYSTEM = Conversation([SYSTEM, USER, REPLY], None, Pair("s\n\nu", "a"))
STYLES = {
    "pair": (PAIR, Pair("u", "a")),
    "gsm8k": ({"question": "u", "answer": "a"}, asked("u")),
    "dolly": ({"instruction": "u", "context": "c", "response": "a"}, asked("u\n\nc")),
    "no context": ({"instruction": "u", "context": "", "response": "a"}, asked("u")),
    "alpaca": ({"instruction": "u", "input": "i", "context": "c", "output": "a"}, asked("u\n\ni\n\nc")),
    "capitals": ({"Input": "u", "Output ": "a"}, asked("u")),
    "number": ({"problem": "u", "answer": 1790000000000000123}, asked("u", "1790000000000000123")),
    "float": ({"problem": "u", "answer": 2.0}, asked("u", "2.0")),
    "pair with system": (PAIR | {"system": "s"}, WITH_SYSTEM),
    "pair with no system": (PAIR | {"system": ""}, Pair("u", "a")),
    "orca": ({"id": "t0.1", "system_prompt": "s", "question": "u", "response": "a"}, WITH_SYSTEM),
    "lists": (
        {"prompt": [USER, REPLY, USER], "completion": [REPLY]},
        Conversation([USER, REPLY | {"weight": 0}, USER, REPLY]),
    ),
    "list and text": ({"prompt": [SYSTEM, USER], "completion": "a"}, Conversation([SYSTEM, USER, REPLY])),
    "json as the answer": (PAIR | {"completion": json.dumps([REPLY])}, Pair("u", json.dumps([REPLY]))),
    "json as the prompt": (PAIR | {"prompt": '[{"from": "Alby"}]'}, Pair('[{"from": "Alby"}]', "a")),
}


@pytest.mark.parametrize("style", STYLES)
def test_published_columns_are_read_as_they_are(saved, style):
    record, expected = STYLES[style]
    (found,), lines = examples(saved(record))
    assert (found, type(found), counts(lines)) == (expected, type(expected), [])


def test_styles_may_share_a_file(saved):
    found, lines = examples(saved(CHAT, PAIR, {"instruction": "u", "output": "a"}))
    assert (found, counts(lines)) == ([Conversation([USER, REPLY]), Pair("u", "a"), asked("u")], [])


def test_one_system_text_makes_all_of_a_files_pairs_conversations(saved):
    assert examples(saved(PAIR, PAIR | {"system": "s"}))[0] == [asked("u"), WITH_SYSTEM]


@pytest.mark.parametrize("record", [PAIR, CHAT, {"instruction": "u", "output": "a"}], ids=list("pca"))
def test_text_beside_an_example_is_named_in_one_line_and_can_be_read_instead(saved, record):
    extra = {"text": "All of it", "score": 3, "row_id": "x1"}
    name = saved(*[record | extra] * 70, record | extra | {"topic": "tides"})
    found, lines = examples(name)
    assert (len(found), counts(lines)) == (71, ['other columns ("text", "topic") of records: 71'])
    assert not are_examples(name, text="text")
    assert read(name)[0][-71:] == ["All of it"] * 71


@pytest.mark.parametrize(
    ("record", "column"),
    [
        (PAIR | {"context": "c"}, "context"),
        (PAIR | {"tools": [{"name": "f"}]}, "tools"),
        (PAIR | {"label": "sport"}, "label"),
        ({"messages": [SYSTEM, USER, REPLY], "system": "another"}, "system"),
        ({"problem": "u", "solution": "a", "answer": "two"}, "answer"),
        (CHAT | {"chat_template_kwargs": {"enable_thinking": False}}, "chat_template_kwargs"),
    ],
)
def test_a_known_column_that_a_record_has_no_use_for_is_named_too(saved, record, column):
    assert counts(examples(saved(record))[1]) == [f'other columns ("{column}") of records: 1']


def test_documents_name_their_other_prose_but_not_ids_dates_and_addresses(saved):
    plain = {"text": "a", "url": "https://example.org/a", "date": "2020-01-02 03:04", "lang": "en"}
    assert not [reason for reason in read(saved(plain))[1].skipped if "columns" in reason]
    name = saved(plain | {"title": ""}, *[plain | {"title": "On tides", "prompt": "Write it"}] * 2)
    assert not are_examples(name)
    assert read(name)[1].skipped == {'other columns ("title", "prompt") of files': 1}


@pytest.mark.parametrize("labels", [(True, False), ("TRUE", "false"), (1, 0)])
def test_an_answer_that_is_labelled_bad_is_not_learned(saved, labels):
    found, lines = examples(
        saved(PAIR | {"label": labels[0]}, PAIR | {"completion": "bad", "label": labels[1]})
    )
    assert (found, counts(lines)) == ([Pair("u", "a")], ['records whose "label" is false: 1'])


def test_a_label_that_is_a_class_skips_nothing_and_a_chat_may_be_labelled_too(saved):
    assert len(examples(saved(*(PAIR | {"label": label} for label in range(3))))[0]) == 3
    assert len(examples(saved({"question": "u", "answer": "a", "label": 0}))[0]) == 1
    assert len(examples(saved(CHAT | {"label": False}, CHAT | {"label": True}))[0]) == 1


@pytest.mark.parametrize(
    "keys", [("prompt", "completion"), ("instruction", "output"), ("question", "answer")]
)
def test_an_empty_answer_is_skipped_and_counted(saved, keys):
    found, lines = examples(saved(*(dict(zip(keys, ["u", a], strict=True)) for a in ("", "a", None, " "))))
    assert (len(found), counts(lines)) == (1, ["empty answers: 3"])


def test_an_empty_reply_is_not_learned_and_the_other_turns_are(saved):
    empty = REPLY | {"content": ""}
    found, lines = examples(saved({"messages": [USER, empty]}, {"messages": [USER, empty, USER, REPLY]}))
    assert (found, counts(lines)) == (
        [Conversation([USER, empty | {"weight": 0}, USER, REPLY])],
        ["empty answers: 2"],
    )


def test_what_pandas_and_alpaca_leave_of_an_empty_cell_is_empty():
    lines = [
        '{"instruction": "u"}',
        '{"instruction": "u", "input": NaN, "output": "a"}',
        '{"question": "u", "answer": NaN}',
    ]
    Path("a.jsonl").write_text("\n".join(lines))
    found, lines = examples("a.jsonl")
    assert (found, counts(lines)) == ([asked("u")], ["empty answers: 2"])


def test_columns_says_which_column_holds_what(saved):
    name = saved({"Frage": "u", "Antwort": "a", "Rolle": "s", "log": [USER, REPLY], "output": "other"})
    found, lines = examples(name, prompt="Frage", completion="antwort", system="Rolle")
    assert (found, counts(lines)) == ([WITH_SYSTEM], ['other columns ("log", "output") of records: 1'])
    assert examples(name, prompt="Frage")[0] == [asked("u", "other")]
    assert examples(name, messages="log")[0] == [Conversation([USER, REPLY])]
    assert not are_examples(name, text="Frage")
    assert read(name, text_key="Frage")[0][-1] == "u"


@pytest.mark.parametrize("role", ["prompt", "completion", "messages", "system"])
def test_a_named_column_that_is_missing_is_an_error_that_lists_those_found(saved, role):
    with pytest.raises(InputError, match=f'no column "typo", which columns.{role} .*"prompt", "completion"'):
        examples(saved(PAIR), **{role: "typo"})


def test_unknown_columns_get_advice_that_keeps_both(saved):
    advice = r'"Frage", "Antwort".*columns\.prompt=NAME columns\.completion=NAME'
    name = saved({"Frage": "u", "Antwort": "a"})
    assert not are_examples(name)
    with pytest.raises(InputError, match=advice):
        read(name)
    with pytest.raises(
        InputError, match=r'"completion" is missing \(found: "question", "reply"\).*columns\.completion=NAME'
    ):
        examples(saved({"question": "u", "reply": "a"}))
    with pytest.raises(InputError, match=r'"y".*found: "Frage", "Antwort"'):
        examples(saved({"Frage": "u", "Antwort": "a"}), prompt="x", completion="y")


def test_the_sources_of_a_mixture_share_the_key_columns():
    for name, record in {"web": {"body": "a"}, "qa": {"q": "u", "a": "a"}, "pairs": PAIR}.items():
        Path(f"{name}.jsonl").write_text(json.dumps(record))
    columns = {"text": "body", "prompt": "q", "completion": "a"}
    assert [are_examples(f"{name}.jsonl", **columns) for name in ("web", "qa")] == [False, True]
    assert are_examples("pairs.jsonl", text="text") and not are_examples("pairs.jsonl", text="body")


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "u", "chosen": "a", "rejected": "b"},
        {"prompt": [USER], "chosen": [REPLY], "rejected": [REPLY]},
        {"prompt": "u", "chosen": [USER, REPLY], "rejected": [USER, REPLY]},
        {"chosen": [USER, REPLY], "rejected": [USER, REPLY]},
        {
            "conversations": [{"from": "human", "value": "u"}],
            "chosen": {"from": "gpt", "value": "a"},
            "rejected": "b",
        },
    ],
)
def test_supervised_tuning_refuses_preferences_and_can_learn_their_chosen_answers(saved, record):
    for columns in {}, {"chosen": "chosen"}:
        with pytest.raises(InputError, match=r"objective.preference"):
            examples(saved(record), **columns)
    (found,), lines = examples(saved(record), completion="chosen")
    assert (found.messages, counts(lines)) == ([USER, REPLY], ['other columns ("rejected") of records: 1'])


def test_messages_as_python_prints_them_are_refused_and_not_learned_as_text():
    Path("a.csv").write_bytes(records_as("a.csv", [{"prompt": str([USER]), "completion": str([REPLY])}]))
    with pytest.raises(InputError, match='line 2: "prompt" holds text that is not JSON'):
        examples("a.csv")


@pytest.mark.parametrize("name", ["saved", "saved/*/*", "saved.zip"])
def test_a_folder_from_save_to_disk_is_read(name):
    rows = datasets.Dataset.from_list([CHAT | {"text": "One doc"}] * 4)
    datasets.DatasetDict(train=rows, test=rows.select([0])).save_to_disk("saved", num_shards={"train": 2})
    datasets.load_from_disk("saved").map(lambda row: {"text": "cached"})
    assert list(Path("saved/train").glob("cache-*.arrow"))
    shutil.make_archive("saved", "zip", "saved")
    assert examples(name)[0] == [Conversation([USER, REPLY])] * 5
    assert read(name)[0] == ["One doc"] * 5
    assert len(examples("saved/train")[0]) == 4
    paths = [re.sub(r"-\d.*\.", ".", source.path) for source in find_inputs(["saved"], Tally())]
    assert paths == ["saved/test/data.arrow", "saved/train/data.arrow", "saved/train/data.arrow"]


def test_an_arrow_file_is_told_by_its_content():
    table = pyarrow.Table.from_pylist([PAIR])
    Path("a.feather").write_bytes(arrow(table, pyarrow.ipc.new_file))
    Path("b.gz").write_bytes(gzip.compress(arrow(table)))
    assert examples("a.feather", "b.gz")[0] == [Pair("u", "a")] * 2


def test_notes_beside_records_are_counted_and_other_text_is_refused():
    Path("data").mkdir()
    for name in "README.md", "LICENSE.txt", "card.md", "notes.txt", "dataset_infos.json":
        Path("data", name).write_text("{}")
    Path("data/chats.jsonl").write_text(json.dumps(CHAT))
    found, lines = examples("data")
    assert (len(found), lines) == (1, ["Skipped notes beside the records: 4 (first: data/LICENSE.txt)"])
    Path("data/novel.txt").write_text("Once")
    with pytest.raises(InputError, match=r"novel\.txt: holds no pairs or conversations"):
        examples("data")


@pytest.mark.parametrize("name", RECORD_FILES[:-1])
def test_a_training_file_can_be_asked_its_questions(name):
    Path(name).write_bytes(records_as(name, [{"question": "u", "answer": "a"}, PAIR, CHAT]))
    assert read_prompts(name) == [Conversation([USER], None, Pair("u", "")), "u", Conversation([USER])]
