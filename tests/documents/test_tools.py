"""Tools and reasoning of every style come out in the one form that transformers gives to a template."""

import json
from pathlib import Path

import datasets
import pytest
from documents.corpus_files import RECORD_FILES, examples, records_as
from transformers.utils import get_json_schema

from gpt_mesh.errors import InputError


def tide(port: str):
    """The next high tide.

    Args:
        port: Where.
    """


TOOL = get_json_schema(tide)
SCHEMA, ARGUMENTS = TOOL["function"], {"port": "Alby"}
CALL = {"name": "tide", "arguments": ARGUMENTS}
AS_TEXT = CALL | {"arguments": json.dumps(ARGUMENTS)}


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def shared(*turns):
    return [{"from": role, "value": text} for role, text in turns]


def called(*functions, **fields):
    return said(
        "assistant", "", tool_calls=[{"type": "function", "function": f, **fields} for f in functions]
    )


def read(name, *records):
    Path(name).write_bytes(records_as(name, records))
    return examples(name)[0]


USER, REPLY = said("user", "When?"), said("assistant", "At six.")
PLAIN = [USER, called(CALL), said("tool", "6"), REPLY]
WITH_IDS = [USER, called(CALL, id="c1"), said("tool", "6", tool_call_id="c1"), REPLY]
STYLES = {
    "transformers": ({"messages": PLAIN, "tools": [TOOL]}, PLAIN),
    "openai": (
        {"messages": [USER, called(AS_TEXT, id="c1") | {"content": None}, *WITH_IDS[2:]], "tools": [TOOL]},
        WITH_IDS,
    ),
    "legacy openai": (
        {
            "messages": [
                USER,
                said("assistant", None, function_call=AS_TEXT),
                said("function", "6", name="tide"),
                REPLY,
            ],
            "functions": [SCHEMA],
        },
        [*PLAIN[:2], said("tool", "6", name="tide"), REPLY],
    ),
    "sharegpt": (
        {
            "conversations": shared(
                ("human", "When?"),
                ("function_call", json.dumps(CALL)),
                ("observation", "6"),
                ("gpt", "At six."),
            ),
            "tools": json.dumps([SCHEMA]),
        },
        PLAIN,
    ),
    "a turn for each call": (
        {
            "messages": [USER, said("assistant", "Wait."), *[said("tool_call", json.dumps(AS_TEXT))] * 2],
            "tools": [json.dumps(TOOL)],
        },
        [USER, called(CALL, CALL) | {"content": "Wait."}],
    ),
    "flat calls": (
        {
            "messages": [
                USER,
                said("assistant", "", tool_calls=[{"name": "tide", "args": ARGUMENTS}]),
                said("ipython", "6"),
                REPLY | {"tool_calls": []},
            ],
            "tools": [{"type": "function", **SCHEMA}],
        },
        PLAIN,
    ),
    "anthropic": (
        {
            "messages": [
                said("user", [{"type": "text", "text": "When?"}]),
                said("assistant", [{"type": "tool_use", "id": "c1", "name": "tide", "input": ARGUMENTS}]),
                said("user", [{"type": "tool_result", "tool_use_id": "c1", "content": "6"}]),
                said("assistant", [{"type": "text", "text": "At "}, {"type": "text", "text": "six."}]),
            ],
            "tools": [
                {"input_schema" if key == "parameters" else key: value for key, value in SCHEMA.items()}
            ],
        },
        WITH_IDS,
    ),
}


@pytest.mark.parametrize("name", RECORD_FILES)
@pytest.mark.parametrize("style", STYLES)
def test_tools_of_every_style_read_alike_in_every_format(style, name):
    record, messages = STYLES[style]
    (found,) = read(name, record)
    assert found.messages == messages
    assert json.dumps(found.tools) == json.dumps([TOOL])


@pytest.mark.parametrize("name", RECORD_FILES)
@pytest.mark.parametrize("as_text", [False, True])
def test_arguments_and_schemas_stay_as_they_are_written(name, as_text):
    written = [
        '{"id": 1790000000000000123, "scale": 2.0}',
        '{"port": {"name": "Alby"}}',
        '{"port": {"n": 2}}',
    ]
    functions = [{"name": "f", "arguments": text if as_text else json.loads(text)} for text in written]
    tools = [
        [{"type": "function", "function": {"name": "f", "parameters": json.loads(text)}}] for text in written
    ]
    found = read(
        name, *({"messages": [USER, called(f)], "tools": t} for f, t in zip(functions, tools, strict=True))
    )
    assert [json.dumps(one.messages[1]["tool_calls"][0]["function"]["arguments"]) for one in found] == written
    assert [json.dumps(one.tools) for one in found] == list(map(json.dumps, tools))


def test_a_null_that_was_written_stays_and_no_arguments_are_an_empty_object():
    functions = [{"name": "f", "arguments": {"port": None}}, {"name": "f", "arguments": ""}, {"name": "f"}]
    (found,) = read("a.jsonl", {"messages": [USER, called(*functions)]})
    assert [call["function"]["arguments"] for call in found.messages[1]["tool_calls"]] == [
        {"port": None},
        {},
        {},
    ]


def test_json_that_datasets_stores_as_text_is_read():
    records = [
        {"messages": PLAIN, "tools": [TOOL]},
        {"messages": [said("user", [{"text": "When?"}]), REPLY], "tools": []},
    ]
    rows = datasets.Dataset.from_list(records, on_mixed_types="use_json")
    assert "Json" in repr(rows.features)
    rows.save_to_disk("saved")
    rows.to_parquet("a.parquet")
    for name in "saved", "a.parquet":
        assert [found[:2] for found in examples(name)[0]] == [(PLAIN, [TOOL]), ([USER, REPLY], None)]


@pytest.mark.parametrize("result", [{"height": 2.0, "port": "Ålby"}, [{"type": "spring", "text": "a"}], 6])
def test_a_tools_result_that_is_data_is_given_as_json(result):
    (found,) = read("a.jsonl", {"messages": [USER, called(CALL), said("tool", result), REPLY]})
    assert found.messages[2] == said("tool", json.dumps(result, ensure_ascii=False))


@pytest.mark.parametrize("name", RECORD_FILES)
def test_reasoning_has_one_name_and_a_developer_stays(name):
    first = [said("developer", "Be brief."), USER]
    expected = [*first, REPLY | {"reasoning_content": "Hm."}]
    keys = ["reasoning_content", "thinking", "reasoning"]
    found = read(name, *({"messages": [*first, REPLY | {key: "Hm."}]} for key in keys))
    assert [one.messages for one in found] == [expected] * 3
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "At six."}]
    assert read(name, {"messages": [said("assistant", parts)]})[0].messages == expected[2:]
    turns = shared(("function_call", f"<think>\nHm.\n</think>\n{json.dumps([CALL])}"))
    assert read(name, {"conversations": turns})[0].messages == [called(CALL) | {"reasoning_content": "Hm."}]


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        (
            said("user", [{"type": "image_url", "text": "a", "image_url": {"url": "a.png"}}]),
            'type "image_url"',
        ),
        (said("tool", [{"type": "image", "source": "a.png"}]), 'type "image"'),
        (said("user", [{"image": "a.png"}]), r"the content is .*a\.png"),
        (called(CALL | {"arguments": '{"port": '}), '"arguments" holds text that is not JSON'),
        (called(CALL | {"arguments": "[1]"}), '"arguments" holds .*must be a JSON object'),
        (called({"arguments": "{}"}), 'the tool call .* has no "name"'),
        (said("function_call", "tide(Alby)"), '"function_call" holds text that is not JSON'),
        (said("assistant", None, audio={"id": "a"}), "the content is null"),
        (REPLY | {"weight": 0.5}, r"the weight is 0\.5"),
    ],
)
def test_what_cannot_be_used_is_an_error_that_names_it(turn, message):
    with pytest.raises(InputError, match=f"a.jsonl, line 1, message 2: .*{message}"):
        read("a.jsonl", {"messages": [USER, turn]})
