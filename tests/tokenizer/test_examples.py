"""Streams of records: batches, long conversations, and a tokenizer's several templates."""

import itertools
import json
import random
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import real_templates
import tokenizers
import transformers
from real_templates import CASES, calling, result, say, source_of, tokenizer_of
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX
from vocabularies import KINDS, TEMPLATE, save_tokenizer, turns

from gpt_mesh import hub
from gpt_mesh.documents.conversations import Conversation, Pair
from gpt_mesh.documents.reading import Tally
from gpt_mesh.errors import InputError
from gpt_mesh.tokenizer import Tokenizer, load_tokenizer, locality, sandbox, words
from gpt_mesh.tokenizer.encoding import Encoder
from gpt_mesh.tokenizer.examples import encode_examples, encoding_key
from gpt_mesh.tokenizer.loading import LocalFolder

LOOP = "{% for m in messages %}<|x|>{{ m.role }}:BODY<|end|>{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<|x|>assistant:{% endif %}"


def encoded(records, tokenizer, tally=None):
    placed = ((record, f"line {number}") for number, record in enumerate(records, 1))
    return encode_examples(placed, tokenizer, tally or Tally())


def long_chat(length):
    return turns(*(f"text {number}" for number in range(length)))


def assert_each_turn_follows_its_prompt(source, messages):
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=real_templates.backend_of(source),
        bos_token="<s>",
        eos_token="</s>",
        chat_template=source,
    )
    (record,) = encoded([Conversation(messages)], tokenizer_of(source))
    places = iter(
        place for place, one in enumerate(messages) if one["role"] == "assistant" and "weight" not in one
    )
    for example in record.examples:
        ids, counts = [max(id_, ~id_) for id_ in example.tolist()], [*(example >= 0), False]
        edges = [at for at in range(1, len(counts)) if counts[at] != counts[at - 1]]
        for start, stop in zip(edges[::2], edges[1::2], strict=True):
            place = next(places)
            asked = theirs.apply_chat_template(
                messages[:place], add_generation_prompt=True, return_dict=False
            )
            assert ids[:start] == asked
            through = theirs.apply_chat_template(messages[: place + 1], tokenize=False)
            assert through.removesuffix("</s>").rstrip().endswith(theirs.decode(ids[start:stop]))
            assert messages[place]["content"] in theirs.decode(ids[start:stop])
    assert next(places, None) is None


@pytest.mark.parametrize("name", ["smollm2", "llama3_1", "qwen2_5", "gemma3", "phi3", "qwen3", "lfm2_2_5"])
def test_each_turn_of_a_long_conversation_has_the_ids_of_transformers(name):
    messages = [say("system", "Be brief."), *long_chat(44)]
    messages[16]["weight"] = 0
    if name in ("qwen2_5", "qwen3"):
        messages[28:28] = calling("Alby", "Brae"), result("Alby"), result("Brae")
    assert_each_turn_follows_its_prompt(source_of(name), messages)


@pytest.mark.parametrize(
    ("start", "body"),
    [
        ("", "{{ loop.index }}"),
        ("", "{{ loop.index0 % 3 }}"),
        ("", "{{ loop.index0 % 2 }}{{ loop.index0 > 20 }}"),
        ("", "{{ messages[19].content if loop.index > 20 }}"),
        ("", "{{ '!' if loop.revindex > 30 }}"),
        ("", "{{ loop.cycle('a', 'b', 'c') }}"),
        ("", "{{ loop.previtem.content if not loop.first }}"),
        ("", "{{ '!' if loop.last and m.content == 'text 33' }}"),
        ("", "{{ '!' if m.content == 'text 8' and messages | length > 30 }}"),
        ("", "{{ '!' if m.content == 'text 8' and messages[-1].content > 'text 4' and messages[20:] }}"),
        ("{% set ns = namespace(n=0) %}", "{% set ns.n = ns.n + 1 %}{{ ns.n }}"),
        ("{% set next = cycler(1, 2, 3).next %}", "{{ next() }}"),
        (
            "{% set late = messages | selectattr('content', 'eq', 'text 8') | list %}",
            "{{ late | length if m.content == 'text 40' }}",
        ),
    ],
)
def test_a_template_that_looks_far_is_followed_in_a_long_conversation(start, body):
    assert_each_turn_follows_its_prompt(
        start + LOOP.replace("BODY", "{{ m.content }}" + body) + PROMPT, long_chat(44)
    )


@pytest.mark.parametrize("name", ["smollm2", "llama3_1", "qwen2_5", "gemma3", "mistral"])
def test_the_messages_that_are_rendered_grow_linearly_with_a_conversation(name, monkeypatch):
    ask, rendered = sandbox.WORKER.ask, []

    def counting(jobs, tokens):
        rendered[-1] += sum(stop for job in jobs for stop, _ in job.cuts)
        return ask(jobs, tokens)

    monkeypatch.setattr(sandbox.WORKER, "ask", counting)
    for length in 64, 128, 256:
        rendered.append(0)
        next(encoded([Conversation(long_chat(length))], tokenizer_of(source_of(name))))
    assert rendered[2] - rendered[1] < 2.2 * (rendered[1] - rendered[0])


@pytest.mark.long
def test_leaving_out_the_middle_changes_no_id_under_any_real_template(monkeypatch):
    chat = [Conversation(long_chat(60))]
    local = [
        tokenizer_of(source) for source in map(source_of, real_templates.NAMES) if locality.reach(source)
    ]
    quick = [[ids.tolist() for ids in next(encoded(chat, tokenizer)).examples] for tokenizer in local]
    monkeypatch.setattr(locality, "reach", lambda _: None)
    assert len(local) > 20
    assert quick == [[ids.tolist() for ids in next(encoded(chat, tokenizer)).examples] for tokenizer in local]


@pytest.mark.parametrize("kind", [*KINDS[:2], "prepending"])
def test_a_stream_is_encoded_in_order_and_read_only_a_little_ahead(kind):
    save_tokenizer(kind, "saved")
    tokenizer, theirs = load_tokenizer("saved"), transformers.AutoTokenizer.from_pretrained("saved")
    numbers, tally = itertools.count(), Tally()
    records = (
        [Pair(f"the {n} c", "at"), Conversation(turns(f"{n}", "cat")), Conversation(turns("alone"))][n % 3]
        for n in numbers
    )
    for record, (example,), is_chat in itertools.islice(encoded(records, tokenizer, tally), 400):
        ids = [max(id_, ~id_) for id_ in example.tolist()]
        if is_chat:
            assert ids == theirs.apply_chat_template(record.messages, return_dict=False)
        else:
            assert (~example[example < 0]).tolist() == theirs(record.prompt).input_ids
            assert theirs.decode(ids).removeprefix("<s> ").removeprefix("<s>") == record.prompt + "at</s>"
    assert next(numbers) < 1000
    assert tally.lines() == [
        "Skipped conversations with no turn of the assistant to learn: 199 (first: line 3)"
    ]


def test_an_error_names_the_first_record_of_a_batch_that_causes_it():
    records = [CASES["plain"], Pair("a", "b"), CASES["call"], CASES["tools"]]
    with pytest.raises(InputError, match=r"^line 3: chat_template: the template leaves out the call"):
        list(encoded(records, tokenizer_of(source_of("smollm2"))))


def test_a_question_is_a_pair_only_for_a_model_without_a_template():
    record = Conversation(turns("a", "b"), plain=Pair("a\n", "b"))
    (plain,) = encoded([record], load_tokenizer("bytes"))
    assert (plain.record, plain.is_chat, plain.examples[0].tolist()) == (record, False, [~97, ~10, 98, 256])
    assert next(encoded([record], tokenizer_of(TEMPLATE))).is_chat


@pytest.mark.parametrize("pattern", [None, *sorted(words._PATTERNS)])
def test_words_that_are_encoded_once_have_the_ids_of_the_whole_text(pattern):
    assert PRETOKENIZE_REGEX in words._PATTERNS
    draw, steps = random.Random(0), tokenizers.pre_tokenizers
    pieces = [
        *"ab1.'s\n\t\r\u00e9\u0301\u0436\u8a9e\u00a0\u2003\u0085\u3000",
        " ",
        " ",
        " ",
        "  ",
        "<think>",
        "</s>",
    ]
    texts = ["".join(draw.choices(pieces, k=draw.randrange(30))) for _ in range(1500)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = steps.ByteLevel(add_prefix_space=False, use_regex=False)
    # Its tokens span words, so that a wrong cut would show.
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=steps.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    first = steps.Split(tokenizers.Regex(pattern), "isolated") if pattern else steps.Digits(True)
    backend.pre_tokenizer = steps.Sequence(
        [first, steps.ByteLevel(add_prefix_space=False, use_regex=not pattern)]
    )
    backend.normalizer = tokenizers.normalizers.NFC()
    backend.add_tokens([tokenizers.AddedToken("<think>", lstrip=True), "   "])
    tokenizer = Tokenizer(backend, "made-up", "</s>")
    encode = tokenizer.corpus_encoder(1 << 20)
    assert encode != tokenizer.encode_batch
    assert [ids.tolist() for ids in encode(texts)] == [backend.encode(text).ids for text in texts]
    backend.add_tokens(["a b"])
    assert tokenizer.corpus_encoder(1 << 20) == tokenizer.encode_batch


@pytest.mark.parametrize("place", ["list", "files", "hub"])
def test_a_template_named_tool_use_is_used_with_tools_and_all_templates_are_kept(place, monkeypatch):
    named = {"default": source_of("smollm2"), "tool_use": source_of("qwen2_5"), "rag": "{{ documents }}"}
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=real_templates.backend_of(named["default"]), eos_token="</s>", chat_template=named
    )
    theirs.save_pretrained("saved", save_jinja_files=place != "list")
    monkeypatch.setattr(
        hub, "download", lambda _, name: f"saved/{name}" if Path("saved", name).exists() else None
    )
    monkeypatch.setattr(
        huggingface_hub,
        "list_repo_tree",
        lambda _, folder, revision: [
            SimpleNamespace(path=f"{folder}/{path.name}") for path in Path("saved", folder).iterdir()
        ],
    )
    tokenizer = load_tokenizer("hf:someone/tools" if place == "hub" else "saved")
    tokenizer.save("again")
    assert transformers.AutoTokenizer.from_pretrained("again").chat_template == named
    for loaded, (messages, tools, _) in itertools.product(
        [tokenizer, load_tokenizer("again")], [CASES["plain"], CASES["result"]]
    ):
        ((example,),) = Encoder(loaded).chat_examples([Conversation(messages, tools)])
        expected = theirs.apply_chat_template(messages, tools, return_dict=False)
        assert [max(id_, ~id_) for id_ in example] == expected
    settings = json.loads(Path("again/tokenizer_config.json").read_text()) | {
        "chat_template": named["default"]
    }
    assert encoding_key(tokenizer.with_conventions(tokenizer_config=settings)) != encoding_key(tokenizer)


@pytest.mark.parametrize(
    "spec", [LocalFolder("gone/checkpoint-1"), LocalFolder("gpt2"), "runs/a", "./a", "~/no/a", "/no"]
)
def test_a_local_path_never_reaches_the_hub(spec, monkeypatch):
    monkeypatch.setattr(hub, "download", lambda *names: pytest.fail(f"{names} went to the hub"))
    Path("runs").mkdir()
    with pytest.raises(InputError, match=r"does not exist|no longer there") as caught:
        load_tokenizer(spec)
    assert isinstance(caught.value.__cause__, FileNotFoundError) == isinstance(spec, LocalFolder)
