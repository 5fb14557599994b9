import itertools
import json

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt_mesh.documents.inputs import find_inputs
from gpt_mesh.documents.reading import Reading, Tally
from gpt_mesh.errors import InputError
from gpt_mesh.tokenizer import Tokenizer, load_tokenizer, loading
from gpt_mesh.tokenizer.pieces import Piece, divide, encode
from gpt_mesh.tokenizer.training import train_tokenizer
from gpt_mesh.tokenizer.words import word_bounds

PROSE = "The quick brown fox, it's said, jumps over 12 lazy dogs.\n\n  Then - naïvely - it rests. " * 60
# The characters on which GPT-2's pattern turns, and some that it joins.
TRICKY = st.lists(
    st.sampled_from([*" \n\t\r'.-_=1a9Ié٣—\x00\x1c\x7f\x85\xa0\u3000", "'s", "'ll", "  ", "the", "ing", "中"])
    | st.characters(codec="utf-8")
).map("".join)


def trained(model, trainer, **parts):
    backend = tokenizers.Tokenizer(model)
    for name, part in parts.items():
        setattr(backend, name, part)
    backend.train_from_iterator(PROSE.splitlines(), trainer)
    return backend


def sentencepiece_like():
    """As in Llama 2: a space is put in front, and nothing splits the text before BPE does."""
    marks = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=70, special_tokens=["<s>", "</s>"], show_progress=False
    )
    return trained(tokenizers.models.BPE(), trainer, normalizer=tokenizers.normalizers.Sequence(marks))


def test_gpt2_gives_its_published_ids():
    gpt2 = load_tokenizer("gpt2")
    assert gpt2.encode("Hello world") == [15496, 995]
    assert (gpt2.encode("!"), gpt2.eos_id, gpt2.n_vocab) == ([0], 50256, 50257)


@pytest.mark.parametrize("name", ["gpt2", "bytes"])
@given(text=st.text())
@settings(deadline=None, max_examples=50, database=None)
def test_any_text_decodes_to_itself(name, text):
    tokenizer = load_tokenizer(name)
    text += "Let N be 5 , it's fine .<|endoftext|>"
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert tokenizer.eos_id not in ids


@pytest.mark.parametrize("name", ["gpt2", "bytes"])
def test_byte_lengths_add_up_to_the_texts_size(name):
    tokenizer, text = load_tokenizer(name), PROSE + "日本語 🙂"
    assert tokenizer.byte_lengths()[[*tokenizer.encode(text), tokenizer.eos_id]].sum() == len(text.encode())


def test_the_saved_bytes_tokenizer_gives_utf8_in_another_library(tmp_path):
    load_tokenizer("bytes").save(str(tmp_path))
    text = "".join(map(chr, range(0x800))) + "中🙂"
    assert tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(text).ids == [
        *text.encode()
    ]


@pytest.mark.parametrize("name", ["gpt2", "bytes"])
def test_transformers_loads_what_we_save_and_we_load_what_it_saves(name, tmp_path):
    transformers = pytest.importorskip("transformers")
    ours = load_tokenizer(name)
    ours.save(str(tmp_path / "ours"))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "ours")
    assert (theirs.encode(PROSE), theirs.eos_token_id) == (ours.encode(PROSE), ours.eos_id)
    theirs.save_pretrained(tmp_path / "theirs")
    assert load_tokenizer(str(tmp_path / "theirs")).fingerprint == ours.fingerprint


def test_a_tokenizer_keeps_its_name_and_fingerprint_in_a_bucket():
    load_tokenizer("bytes").save("ram://tokenizers/saved")
    loaded = load_tokenizer("ram://tokenizers/saved")
    assert (loaded.name, loaded.fingerprint) == ("bytes", load_tokenizer("bytes").fingerprint)


def test_libais_vocab_and_merges_files_are_gpt2(tmp_path):
    gpt2 = load_tokenizer("gpt2")
    tokenizers.Tokenizer.from_str(gpt2.to_json()).model.save(str(tmp_path), "gpt2")
    loaded = load_tokenizer(str(tmp_path))
    assert (loaded.encode("Hello world"), loaded.eos_id) == ([15496, 995], 50256)
    assert loaded.fingerprint == gpt2.fingerprint != load_tokenizer("bytes").fingerprint


def test_a_hub_tokenizer_follows_its_side_files_and_never_truncates(monkeypatch):
    backend = tokenizers.Tokenizer.from_str(load_tokenizer("bytes").to_json())
    backend.enable_truncation(4)
    config = {
        "add_prefix_space": True,
        "eos_token": {"content": "<end>"},
        "added_tokens_decoder": {"257": {"content": "<end>", "special": True}},
    }
    repository = {
        "tokenizer.json": backend.to_str().encode(),
        "tokenizer_config.json": json.dumps(config).encode(),
    }
    monkeypatch.setattr(loading, "_hub_file", lambda _, name: repository.get(name))
    loaded = load_tokenizer("hf:someone/model")
    assert (loaded.encode("abcdef<end>"), loaded.eos_id, loaded.n_vocab) == ([*b" abcdef<end>"], 257, 258)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing/tokenizer.json", "does not exist"),
        ("broken.json", "not a valid tokenizer.json"),
        (".", "holds no"),
    ],
)
def test_a_bad_tokenizer_path_is_named(tmp_path, name, message):
    (tmp_path / "broken.json").write_text("{}")
    with pytest.raises(InputError, match=f"{tmp_path}.*{message}"):
        load_tokenizer(str(tmp_path / name))


@pytest.fixture(scope="module")
def remembering_encoder():
    return load_tokenizer("gpt2").corpus_encoder(cache_bytes=50_000)


@given(texts=st.lists(TRICKY, max_size=4))
@settings(deadline=None, max_examples=300, database=None)
def test_remembering_words_never_changes_the_ids(remembering_encoder, texts):
    assert [ids.tolist() for ids in remembering_encoder(texts)] == [
        *map(load_tokenizer("gpt2").encode, texts)
    ]


def assert_words_split_as_their_text_does(text):
    """Stronger than equal ids, which a vocabulary may give by chance."""
    splitter, content = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False), text.encode()
    words = [content[start:stop].decode() for start, stop in itertools.pairwise(word_bounds(content))]
    apart = [part for word in words for part, _ in splitter.pre_tokenize_str(word)]
    assert apart == [part for part, _ in splitter.pre_tokenize_str(text)]


def test_words_end_only_where_the_pattern_splits_for_every_short_text_of_tricky_characters():
    for characters in itertools.product("s1!' \né\x1c\xa0\u3000", repeat=4):
        assert_words_split_as_their_text_does("".join(characters))
    for code in [*range(0x100), *range(0x2000, 0x2030), 0x1680, 0x180E, 0x205F, 0x3000, 0xFEFF, 0x1F642]:
        assert_words_split_as_their_text_does("a{0}1{0}!{0}  {0}\n\n{0}'{0} a {0} \n".format(chr(code)))


@pytest.mark.parametrize("cache_bytes", [0, 1 << 24])
def test_words_that_differ_only_in_their_length_or_their_end_keep_their_own_ids(cache_bytes):
    tokenizer = load_tokenizer("gpt2")
    encoder = tokenizer.corpus_encoder(cache_bytes)
    texts = [one * length + last for one, last in ("ab", "\0\1", " \t") for length in range(20)]
    texts += [text[:-1] for text in texts]
    for batch in texts, texts[::-1], []:
        assert [ids.tolist() for ids in encoder(batch)] == [*map(tokenizer.encode, batch)]


@pytest.mark.parametrize("kind", ["gpt2", "sentencepiece"])
@pytest.mark.parametrize(
    "text", [PROSE, PROSE.replace("\n", ""), "日本語の文章、そして句点。" * 400], ids=len
)
def test_a_long_document_gets_the_same_ids_in_pieces_as_whole(kind, text):
    tokenizer = load_tokenizer("gpt2") if kind == "gpt2" else Tokenizer(sentencepiece_like(), kind, "</s>")
    pieces = list(divide(Piece(text), tokenizer, 100))
    assert len(pieces) > 10
    assert [id_ for ids in encode(pieces, tokenizer.encode_batch) for id_ in ids] == tokenizer.encode(text)


def test_a_trained_tokenizer_compresses_its_corpus_and_is_lossless_on_other_text(tmp_path):
    (tmp_path / "a.txt").write_text(PROSE, "utf-8")
    tokenizer = train_tokenizer(find_inputs([str(tmp_path)], Tally()), 300, Reading(), "own")
    assert (tokenizer.n_vocab, tokenizer.eos_id) == (300, 0)
    assert len(tokenizer.encode(PROSE)) < len(PROSE) / 1.5
    unseen = "\x00 \ufb01 e\u0301 Привет\r\n🙂 <|padding|>  "
    assert tokenizer.decode(tokenizer.encode(unseen)) == unseen
