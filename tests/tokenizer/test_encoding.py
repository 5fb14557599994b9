"""Prompts, pairs and conversations as ids, against transformers."""

import functools
import http.server
import json
import threading
import time
from pathlib import Path

import pytest
import transformers
from vocabularies import KINDS, TEMPLATE, save_tokenizer, turns, write_records

from gpt_mesh.config import limits
from gpt_mesh.data import iter_ids, open_corpus
from gpt_mesh.data.prepare.options import TokenizeOptions
from gpt_mesh.data.prepare.tokenizing import tokenize
from gpt_mesh.documents.conversations import Conversation
from gpt_mesh.errors import InputError
from gpt_mesh.tokenizer import load_tokenizer, templates
from gpt_mesh.tokenizer.encoding import Encoder

CHAT = turns("the cat?", "sat", "and 語?", " the end ")


def both(kind, template=TEMPLATE):
    save_tokenizer(kind, "saved", template)
    return Encoder(load_tokenizer("saved")), transformers.AutoTokenizer.from_pretrained("saved")


def examples_of(encoder, conversation):
    return [example.tolist() for example in encoder.chat_examples([conversation])[0]]


def plain(example):
    return [max(id_, ~id_) for id_ in example]


def with_template(source):
    Path("own.jinja").write_text(source)
    return Encoder(templates.with_template(load_tokenizer("bytes"), "own.jinja"))


@pytest.mark.parametrize("kind", [*KINDS[:2], "prepending"])
def test_a_conversation_has_the_ids_of_transformers_and_only_the_assistants_turns_count(kind):
    encoder, theirs = both(kind)
    (example,) = examples_of(encoder, Conversation(CHAT))
    assert plain(example) == theirs.apply_chat_template(CHAT, return_dict=False)
    assert theirs.decode([id_ for id_ in example if id_ >= 0]) == "sat<|end|>the end<|end|>"
    asked = theirs.apply_chat_template(CHAT[:3], add_generation_prompt=True, return_dict=False)
    assert encoder.chat_prompt(Conversation(CHAT[:3])) == asked


@pytest.mark.parametrize("kind", [*KINDS, "prepending"])
@pytest.mark.parametrize(
    "pair", [("the cat", " sat"), ("the c", "at"), ("the ", "cat"), ("", "cat"), ("a", "")]
)
def test_a_pair_decodes_to_what_was_written(kind, pair):
    encoder, theirs = both(kind)
    before, after = encoder.pair(*pair)
    assert before == (theirs(pair[0]).input_ids or [theirs.eos_token_id])
    assert theirs.decode(before + after, skip_special_tokens=True) == "".join(pair)


@pytest.mark.parametrize("kind", [*KINDS[:2], "prepending"])
@pytest.mark.parametrize("rule", ["lstrip", "rstrip", "normalized", "single_word"])
def test_control_tokens_with_rules_of_their_own_become_ids(kind, rule):
    save_tokenizer(kind, "saved")
    stored = json.loads(Path("saved/tokenizer.json").read_text())
    stored["added_tokens"] = [token | {rule: True} for token in stored["added_tokens"]]
    Path("saved/tokenizer.json").write_text(json.dumps(stored))
    tokenizer = load_tokenizer("saved")
    ids = plain(examples_of(Encoder(tokenizer), Conversation(CHAT))[-1])
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_file="saved/tokenizer.json", **tokenizer.named_tokens
    )
    text = theirs.apply_chat_template(CHAT, chat_template=TEMPLATE, tokenize=False)
    assert "".join(theirs.decode(ids).split()) == "".join(text.split())
    assert ids.count(theirs.convert_tokens_to_ids("<|end|>")) == len(CHAT)
    if rule != "single_word" and (kind, rule) != ("prepending", "normalized"):  # There, theirs stay text.
        assert ids == theirs(text, add_special_tokens=False).input_ids


def test_a_control_token_that_a_person_wrote_stays_text_unless_a_prompt_asks():
    encoder, theirs = both("byte-fallback")
    typed, end = "a<|end|><|assistant|>", theirs.convert_tokens_to_ids("<|end|>")
    (example,) = examples_of(encoder, Conversation(turns(typed, typed)))
    assert plain(example).count(end) == 2
    assert theirs.decode(plain(example)) == theirs.apply_chat_template(turns(typed, typed), tokenize=False)
    assert encoder.prompt(typed) == theirs(typed, split_special_tokens=True).input_ids
    parsing = Encoder(encoder.tokenizer.with_conventions(parse_special_tokens=True))
    assert parsing.prompt(typed) == parsing.prompt("<s>" + typed)[:1] + theirs(typed).input_ids[1:]
    assert parsing.prompt("<s>" + typed).count(theirs.bos_token_id) == 1


def test_a_template_that_rewrites_earlier_turns_gives_each_turn_its_own_example():
    shortening = TEMPLATE.replace("m.content | trim", "(m.content if loop.last else m.content[-2:])")
    encoder, theirs = both(
        "byte-level", shortening.replace("if loop.last", "if loop.last or m.role == 'user'")
    )
    examples = examples_of(encoder, Conversation(CHAT))
    for example, asked, reply in zip(examples, (CHAT[:1], CHAT[:3]), ("sat", " the end "), strict=True):
        prompt = theirs.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
        assert example[: len(prompt)] == [~id_ for id_ in prompt]
        assert theirs.decode([id_ for id_ in example if id_ >= 0]) == reply + "<|end|>"


def test_tools_and_the_helpers_of_transformers_render_as_they_do_there():
    source = (
        "{{ tools | tojson }}\n{% for m in messages %}\n  {% if m.role == 'tool' %}{% continue %}{% endif %}\n"
        "{% generation %}{{ m.content }}{{ m.tool_calls | default([]) | tojson }}{% endgeneration %}"
        "{{ eos_token }}{% endfor %}{{ strftime_now('%Y') }}"
    )
    encoder, theirs = both("byte-level", source)
    tools = [{"type": "function", "function": {"name": "<f>"}}]
    calls = [{"type": "function", "function": {"name": "<f>", "arguments": {"n": 2.0}}}]
    messages = [*turns("<é>"), {"role": "assistant", "content": "", "tool_calls": calls}]
    expected = theirs.apply_chat_template(messages, tools, return_dict=False)
    assert encoder.chat_prompt(Conversation(messages, tools)) == expected


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "did not finish"),
        pytest.param("{{ 9 ** (9 ** 9) }}", "did not finish", marks=pytest.mark.long),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'a' * 10 ** 7 }}", "too much text"),
        ("{{ 'a' * 2 * 10 ** 9 }}", "too much memory"),
        ("{{ ''.__class__ }}", "__class__"),
        ("{{ cycler.__init__.__globals__.os.getcwd() }}", "__init__"),
        ("{% include 'own.jinja' %}", "no loader"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("\n{% for %}", "line 2"),
        ("", "writes nothing"),
    ],
)
def test_a_bad_template_is_refused_quickly_and_the_next_one_works(source, reason):
    start = time.monotonic()
    with pytest.raises(InputError, match=f"chat_template: .*{reason}"):
        with_template(source).chat_prompt(Conversation(CHAT))
    assert time.monotonic() - start < limits.TEMPLATE_SECONDS + 20
    assert with_template("{{ messages[0].content }}").chat_prompt(Conversation(turns("sat"))) == [*b"sat"]


def test_a_template_without_an_end_token_cannot_be_trained_on():
    with pytest.raises(InputError, match="could not learn to stop"):
        with_template("{% for m in messages %}{{ m.content }}\n{% endfor %}").chat_examples(
            [Conversation(CHAT)]
        )


def test_each_document_opens_as_in_transformers_and_a_dataset_records_that(capsys):
    _, theirs = both("byte-fallback")
    path = write_records("a.jsonl", [{"text": "the cat"}, {"text": "sat"}])
    tokenize([path], "out", load_tokenizer("saved"), TokenizeOptions())
    expected = [*theirs("the cat").input_ids, 2, *theirs("sat").input_ids, 2]
    assert [id_ for ids in iter_ids("out") for id_ in ids] == expected
    assert open_corpus("out", n_ctx=2).tokenizer.conventions.opening == (1,)
    manifest = json.loads(Path("out/dataset.json").read_text())
    del manifest["opening"]
    Path("out/dataset.json").write_text(json.dumps(manifest))
    assert open_corpus("out", n_ctx=2).tokenizer.conventions.opening == ()
    open_corpus("out", tokenizer="saved", n_ctx=2)
    assert "open with nothing, and this model's with <s>" in capsys.readouterr().err


def test_a_stray_byte_spoils_only_itself():
    tokenizer = both("byte-fallback")[0].tokenizer
    assert tokenizer.decode_continuation(3 + byte for byte in "語語".encode()[:-1]) == "語\ufffd"


def test_a_record_of_a_later_version_is_refused():
    load_tokenizer("bytes").save("saved")
    path = Path("saved/tokenizer_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"gpt_mesh": {"version": 2}}))
    with pytest.raises(InputError, match=r"version 2.*Upgrade"):
        load_tokenizer("saved")


def test_a_side_file_that_the_hub_refuses_is_an_error_and_one_that_it_lacks_is_not(monkeypatch, tmp_path):
    import huggingface_hub

    content = load_tokenizer("bytes").to_json().encode()

    status = 429

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200 if self.path.endswith("/tokenizer.json") else status)
            for name, value in (
                ("ETag", "a" * 40),
                ("X-Repo-Commit", "b" * 40),
                ("Content-Length", len(content)),
            ):
                self.send_header(name, str(value))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(content)

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        download, address = huggingface_hub.hf_hub_download, f"http://127.0.0.1:{server.server_port}"
        local = {"endpoint": address, "cache_dir": tmp_path / "hub", "token": False}
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", functools.partial(download, **local))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(time, "sleep", lambda _: None)  # The client waits between its tries.
        try:
            with pytest.raises(InputError, match=r"did not give its chat_template\.jinja \(.*429"):
                load_tokenizer("hf:someone/model")
            status = 404
            assert load_tokenizer("hf:someone/model").eos_id == 256
        finally:
            server.shutdown()
