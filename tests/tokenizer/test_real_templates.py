"""Conversations of every kind under the templates of real models, against transformers."""

import itertools
import json

import jinja2
import pytest
import real_templates
import transformers
from real_templates import ANSWER, ASK, CASES, calling, say, source_of, tokenizer_of

from gpt_mesh.documents.conversations import Conversation
from gpt_mesh.errors import InputError
from gpt_mesh.tokenizer import Tokenizer
from gpt_mesh.tokenizer.encoding import Encoder, ending_turns

USUAL = [
    *("smollm2", "llama3_1", "qwen2_5", "qwen3", "gptoss", "gemma4", "glm4_7"),
    *("deepseekv3", "deepseek_r1_distill", "olmo3_think", "mistral_large_4", "idefics3"),
]
ARGUMENTS = '{"port": "Alby", "day": 1790000000000000123}'
DEEPSEEK_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"


def replies(encoder, conversation):
    """The ids before each stretch that counts, and its text."""
    found = []
    for example in encoder.chat_examples([conversation])[0]:
        seen = []
        for counts, ids in itertools.groupby(example.tolist(), lambda id_: id_ >= 0):
            ids = [max(id_, ~id_) for id_ in ids]
            found += [(seen, encoder.tokenizer.decode(ids))] * counts
            seen = seen + ids
    return found


def texts_of(message):
    """What must not vanish of it."""
    texts = [
        message["content"].replace("<think>", "").replace("</think>", "\n"),
        message.get("reasoning_content", ""),
    ]
    texts += [call["function"]["arguments"]["port"] for call in message.get("tool_calls", [])]
    return [line for line in "\n".join(texts).splitlines() if line]


def spellings(messages):
    """Each way in which a user of transformers might write these messages for one template or another."""
    options = ["developer", "system"], ["reasoning_content", "thinking", "inline", None], *[[False, True]] * 2
    found = {}
    for role, field, is_text, in_parts in itertools.product(*options):
        spelled = json.loads(json.dumps(messages))
        for message in spelled:
            message["role"] = role if message["role"] == "developer" else message["role"]
            thought = message.pop("reasoning_content", None)
            if field and message["content"].startswith("<think>"):
                thought, message["content"] = message["content"][8:].split("\n</think>\n\n")
            if thought and field == "inline":
                message["content"] = f"<think>\n{thought}\n</think>\n\n{message['content']}"
            elif thought and field:
                message[field] = thought
            for call in message.get("tool_calls", []) * is_text:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
            if in_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
        found[json.dumps(spelled)] = spelled
    return found.values()


def rendered(theirs, messages, tools, prompts):
    try:
        return theirs.apply_chat_template(messages, tools, add_generation_prompt=prompts, tokenize=False)
    except (jinja2.TemplateError, TypeError, AttributeError):
        return ""


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.long] * (name not in USUAL)) for name in real_templates.NAMES],
)
def test_each_turn_is_learned_whole_after_the_prompt_of_transformers_or_the_record_is_refused(name):
    source = source_of(name)
    encoder = Encoder(tokenizer_of(source))
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=real_templates.backend_of(source),
        bos_token="<s>",
        eos_token="</s>",
        chat_template=source,
    )
    for case, (messages, tools, _) in CASES.items():
        try:
            found = replies(encoder, CASES[case])
        except InputError as error:
            assert case not in ("plain", "unlearned"), error
            if "leaves out" in str(error):  # Then it does so however the record is spelled.
                wanted = [text for message in messages for text in texts_of(message)] + ["Gives high"] * bool(
                    tools
                )
                for spelled in spellings(messages):
                    cuts = [
                        rendered(theirs, spelled[: stop + 1], tools, False) for stop in range(len(messages))
                    ]
                    shown = [cuts[place] for place, one in enumerate(messages) for _ in texts_of(one)] + cuts[
                        -1:
                    ]
                    is_repr = "'text':" in cuts[-1] or "'port':" in cuts[-1]
                    is_inline = "<think>\nMoons" in cuts[1] and "reason" in case
                    is_whole = all(text in cut for text, cut in zip(wanted, shown, strict=False))
                    assert is_repr or is_inline or not is_whole, (case, error)
            continue
        places = [
            i for i, one in enumerate(messages) if one["role"] == "assistant" and one.get("weight") != 0
        ]
        assert len(found) == len(places), case
        for (ids, reply), place, start in zip(found, places, [-1, *places], strict=False):
            assert ids == encoder.chat_prompt(Conversation(messages[:place], tools)), case
            prompt = theirs.decode(ids)
            assert ids == theirs(prompt, add_special_tokens=False).input_ids, case
            assert any(rendered(theirs, one[:place], tools, True) == prompt for one in spellings(messages)), (
                case
            )
            for message in messages[start + 1 : place]:
                assert texts_of(message)[0] in prompt, case
            assert not tools or "Gives high" in prompt, case
            assert all(text in reply for text in texts_of(messages[place])), case
            assert not any(text in reply for text in ("When is", "Noon at", '\\"port', "'port':")), case
            assert theirs(reply, add_special_tokens=False).input_ids[-1] in encoder.end_ids(chat=True), case


@pytest.mark.parametrize(
    ("name", "case", "first", "last"),
    [
        ("llama3_1", "call", None, '{"name": "tide", "parameters": ' + ARGUMENTS + "}<|eot_id|>"),
        (
            "qwen2_5",
            "call",
            None,
            '<tool_call>\n{"name": "tide", "arguments": ' + ARGUMENTS + "}\n</tool_call><|im_end|>",
        ),
        ("qwen3", "reasoning", None, "<think>\nIt turns.\n</think>\n\nIt falls.<|im_end|>"),
        (
            "gptoss",
            "reasoned call",
            "<|channel|>analysis<|message|>Moons pull.<|end|><|start|>assistant to=functions.tide"
            f"<|channel|>commentary json<|message|>{ARGUMENTS}<|call|>",
            "<|channel|>final<|message|>At twelve.<|return|>",
        ),
        # Its prompt opens the reasoning, which the template cuts from every finished turn.
        (
            "deepseek_r1_distill",
            "inline",
            "Moons pull.\n</think>\n\nAt twelve." + DEEPSEEK_END,
            "\n</think>\n\nIt falls." + DEEPSEEK_END,
        ),
        ("olmo3_think", "reasoning", None, "\nIt turns.\n</think>\n\nIt falls.</s>"),
        # It reads reasoning only from its field.
        (
            "qwen3_8",
            "inline",
            "Moons pull.\n</think>\n\nAt twelve.<|im_end|>",
            "\n</think>\n\nIt falls.<|im_end|>",
        ),
        # The model stops at the token that opens the next message.
        (
            "glm4_7",
            "result",
            "</think><tool_call>tide<arg_key>port</arg_key><arg_value>Alby</arg_value><arg_key>day</arg_key>"
            "<arg_value>1790000000000000123</arg_value></tool_call><|observation|>",
            "</think>It falls.<|user|>",
        ),
        ("inkling", "plain", None, "<|content_text|>It falls.<|end_message|><|content_model_end_sampling|>"),
        ("phi3", "plain", None, "It falls.<|end|>"),
    ],
)
def test_a_reply_is_what_the_model_would_write(name, case, first, last):
    found = [reply for _, reply in replies(Encoder(tokenizer_of(source_of(name))), CASES[case])]
    assert found[-1] == last
    assert first in (None, found[0])


def test_a_reply_goes_on_to_the_tokenizers_own_end_where_that_follows():
    encoder = Encoder(tokenizer_of(source_of("cohere2"), "<|END_OF_TURN_TOKEN|>"))
    assert replies(encoder, CASES["plain"])[0][1] == "At twelve.<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"


def test_a_template_that_wants_arguments_as_text_gets_json():
    ((_, reply),) = replies(Encoder(tokenizer_of(source_of("deepseekv3_v2"))), CASES["call"])
    assert f"tide\n```json\n{ARGUMENTS}\n```" in reply


@pytest.mark.parametrize(
    ("name", "role"), [("smollm2", "system"), ("qwen2_5", "system"), ("muse_spark", "developer")]
)
def test_a_developer_is_the_system_where_the_template_has_no_such_role(name, role):
    encoder, source = Encoder(tokenizer_of(source_of(name))), source_of(name)
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=real_templates.backend_of(source), bos_token="<s>"
    )
    asked = [say(role, "Be brief."), ASK]
    expected = theirs.apply_chat_template(
        asked, chat_template=source, add_generation_prompt=True, return_dict=False
    )
    assert replies(encoder, CASES["developer"])[0][0] == expected


@pytest.mark.parametrize(
    ("name", "conversation", "problem"),
    [
        ("smollm2", CASES["call"], 'leaves out the call of "tide" in message 2. Write the call as content'),
        ("smollm2", CASES["tools"], 'leaves out the tool "tide". Describe the tools in a system message'),
        ("smollm2", CASES["reasoning"], "leaves out the reasoning of message 2. Remove it"),
        ("llama3_1", CASES["call and text"], "leaves out the text beside the tool call in message 2"),
        ("llama3_1", CASES["parallel"], "only supports single tool-calls"),
        ("gptoss", CASES["parallel"], "in message 2. Give each call a message of its own"),
        ("gptoss", Conversation([ASK, say("system", "a"), ANSWER]), 'message 2, whose role is "system"'),
        ("phi3", Conversation([ASK, say("tool", "a"), ANSWER]), "leaves out the tool's result in message 2"),
        ("phi3", Conversation([ASK, ANSWER, say("tool", "a")]), "leaves out the tool's result in message 3"),
        ("phi3", Conversation([ASK, calling("Alby", weight=0), ASK, ANSWER]), "leaves out the call"),
        ("deepseekv3_v5", CASES["inline"], "leaves out reasoning in the content of message 2"),
        ("qwen3", Conversation([ASK, say("assistant", "a<think>b</think>c")]), "leaves out reasoning"),
        ("qwen3_5_nothink", CASES["reasoning"], "enable_thinking = true"),
        ("gemma4_v10", CASES["reasoning"], "enable_thinking = true"),
    ],
)
def test_what_a_template_cannot_teach_is_named_with_a_fix(name, conversation, problem):
    encoder = Encoder(tokenizer_of(source_of(name)))
    with pytest.raises(InputError, match=problem):
        encoder.chat_examples([CASES["plain"], conversation])


def test_a_call_that_no_token_ends_is_refused():
    source = (
        "{% for m in messages %}{% for call in m.tool_calls %}{{ call | tojson }}<|next|>"
        "{% else %}{{ m.content }}<|end|>{% endfor %}{% endfor %}"
    )
    with pytest.raises(InputError, match="a tool call with no end token"):
        Encoder(tokenizer_of(source)).chat_examples([CASES["call"]])


def test_turning_thinking_on_as_advised_lets_reasoning_be_learned():
    encoder = Encoder(tokenizer_of("{% set enable_thinking = true %}" + source_of("qwen3_5_nothink")))
    assert replies(encoder, CASES["reasoning"])[0][1] == "Moons pull.\n</think>\n\nAt twelve.<|im_end|>"


def test_a_chat_does_not_lose_its_system_message_either():
    with pytest.raises(InputError, match="leaves out message 2"):
        Encoder(tokenizer_of(source_of("gptoss"))).chat_prompt(Conversation([ASK, say("system", "a")]))


def test_think_tags_that_are_control_tokens_become_ids_only_in_the_assistants_text():
    source = source_of("qwen3")
    backend = real_templates.backend_of(source)
    backend.add_special_tokens(["<think>", "</think>"])
    tokenizer = Tokenizer(backend, "made-up", "</s>").with_conventions(
        tokenizer_config={"chat_template": source}
    )
    chat = Conversation([say("user", "</think>"), CASES["inline"].messages[1]])
    ((example,),) = Encoder(tokenizer).chat_examples([chat])
    assert tokenizer.decode(example[example >= 0]) == "<think>\nMoons pull.\n</think>\n\nAt twelve.<|im_end|>"
    assert backend.token_to_id("</think>") in example and ~backend.token_to_id("</think>") not in example


def test_a_sample_stops_after_a_tool_call_too():
    tokenizer = ending_turns(tokenizer_of(source_of("gptoss")))
    assert tokenizer.decode(tokenizer.end_ids) == "</s><|return|><|call|>"
