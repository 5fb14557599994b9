import csv
import gzip
import io
import json
import random
import sys

import pyarrow
import pytest
from documents.corpus_files import COMPRESSORS, arrow, parquet, read, tar, zipped
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt_mesh import files
from gpt_mesh.documents import decoding
from gpt_mesh.documents.cleaning import Cleaning
from gpt_mesh.errors import InputError

DOCUMENTS = ["Un café, “s'il vous plaît”.", 'Two\nlines; "quoted"']
JSONL = "".join(json.dumps({"meta": {}, "text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS)
CSV = 'id,text\n1,"Un café, “s\'il vous plaît”."\n2,"Two\nlines; ""quoted"""\n'


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


FORMATS = {
    "a.jsonl": JSONL.encode(),
    "a.json": json.dumps([{"text": text} for text in DOCUMENTS], indent=2).encode(),
    "a.csv": CSV.encode(),
    "a.parquet": parquet(score=[1, 2], text=DOCUMENTS),
    "a.arrow": arrow(pyarrow.table({"score": [1, 2], "text": DOCUMENTS})),
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("wrapping", ["", *COMPRESSORS, "zip", "tar", "tar.zst", "zip.gz"])
def test_every_format_reads_alike_plain_compressed_or_in_an_archive(saved, name, wrapping):
    content = FORMATS[name]
    for kind in filter(None, wrapping.split(".")):
        pack = {"zip": zipped, "tar": tar}.get(kind)
        content = pack({f"inner/{name}": content}) if pack else COMPRESSORS[kind](content)
    assert read(saved(f"{name}.{wrapping}".rstrip(".").upper(), content))[0] == DOCUMENTS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_files_read_the_same_however_an_editor_saved_them(saved, encoding, line_end):
    text = "\n".join(DOCUMENTS) + "\n"
    for name, content, expected in (
        ("a.md", text, [text]),
        ("a.jsonl", JSONL, DOCUMENTS),
        ("a.csv", CSV, DOCUMENTS),
    ):
        assert read(saved(name, content.replace("\n", line_end).encode(encoding)))[0] == expected


def test_a_carriage_return_stays_unless_it_is_how_the_file_was_saved(saved):
    assert read(saved("mixed.txt", "a\r\nb\nc\r"))[0] == ["a\r\nb\nc\r"]
    windows = saved("windows.txt", "a\r\nb\r\n")
    assert read(windows)[1].converted == {"files from CRLF line ends": 1}
    assert read(windows, keep_crlf=True)[0] == ["a\r\nb\r\n"]


SENTENCES = [
    ("cp1250", "Včera večer jsme šli přes řeku do města, protože děti chtěly vidět nové náměstí a věž."),
    ("cp1250", "Tegnap este átmentünk a hídon, mert a gyerekek látni akarták az első gyönyörű szökőkutat."),
    (
        "cp1254",
        "Dün akşam köprüden geçtik, çünkü çocuklar İstanbul'un ışıklarını ve dağları görmek istiyordu.",  # noqa: RUF001
    ),
    ("cp1251", "Вчера вечером мы перешли через реку, потому что дети хотели увидеть новую площадь."),
    ("gbk", "昨天晚上我们过了河，因为孩子们想看看新的广场和那座很高的塔。"),  # noqa: RUF001
    ("shift_jis", "昨日の夜、子供たちが新しい広場を見たがったので、私たちは川を渡りました。"),
]


@pytest.mark.parametrize(("encoding", "text"), SENTENCES, ids=["cs", "hu", "tr", "ru", "zh", "ja"])
def test_text_in_its_languages_code_page_is_read_in_every_format(saved, encoding, text):
    record = json.dumps({"text": text}, ensure_ascii=False)
    for name, content in ("a.txt", text), ("a.jsonl", record), ("a.csv", f'id,text\n1,"{text}"\n'):
        documents, tally = read(saved(name, content.encode(encoding)))
        assert (documents, len(tally.converted)) == ([text], 1)


def test_a_named_encoding_overrules_the_detected_one(saved):
    text = SENTENCES[0][1]
    path = saved("a.txt", text.encode("cp1250"))
    assert read(path, encoding="latin-1")[0] == [text.encode("cp1250").decode("latin-1")]
    with pytest.raises(InputError, match=r"a\.txt, line 1.*--encoding NAME.*encoding=NAME"):
        read(path, encoding="utf-8")


@pytest.mark.parametrize("fault", [b"\xff", b"\xe9", "🙂".encode()[:3]])
@pytest.mark.parametrize("text", ["café\n", SENTENCES[0][1] + "\n", SENTENCES[4][1] + "\n"])
def test_utf8_with_a_damaged_byte_is_named_and_not_taken_for_a_code_page(saved, text, fault):
    with pytest.raises(InputError, match=r"a\.txt, line 2: the text is not valid Unicode"):
        read(saved("a.txt", text.encode() + fault + b" and on\n"))


def test_utf8_that_starts_long_after_a_damaged_byte_is_not_garbled(saved, monkeypatch):
    monkeypatch.setattr(decoding, "CHUNK", 63)
    with pytest.raises(
        InputError, match=r"a\.txt, line \d+: the text is UTF-8 after this line, but not before"
    ):
        read(saved("a.txt", b"Un caf\xe9 au lait.\n" + b"Plain words.\n" * 100 + "Un café.\n".encode()))


@pytest.mark.parametrize("shift", range(5))
def test_utf8_is_read_wherever_the_sample_cuts_a_character(saved, monkeypatch, shift):
    monkeypatch.setattr(decoding, "CHUNK", 63)
    text = "é" + "a" * (120 + shift) + "🙂 and on"
    assert read(saved("a.txt", text))[0] == [text]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("ภาษาไทยเป็นภาษาที่มีระดับเสียง\n" * 5, "utf-16-le"),
        ("ภาษาไทยเป็นภาษาที่มีระดับเสียง\n" * 5, "utf-16-be"),
        ("Привет, мир\n", "utf-16-le"),
        ("Plain text", "utf-32-be"),
        ("Title\n日本語の文章です。", "iso2022_jp"),
        ("한국어 문장입니다.\n둘째 줄입니다.", "iso2022_kr"),
        ("café", "cp1252"),
        ("„Der Fuß tut weh“, sagte Jörg über die Größe.", "cp1252"),
        ("Näyttää mahdolliset täydenteet valitsimista riippuen.", "cp1252"),
    ],
)
def test_an_encoding_without_a_mark_is_read_and_reported(saved, text, encoding):
    documents, tally = read(saved("a.txt", text.encode(encoding)))
    name = encoding.replace("cp", "Windows-").replace("_", "-")
    assert (documents, tally.converted) == ([text], {f"files from {name}": 1})


@pytest.mark.parametrize(
    "text",
    [
        "schÃ¶n",
        "\x1b[32mgreen\x1b[0m é",
        "padded\0\n",
        "!?" * 50,
        "é",
        "+/v8 a",
        "~{<:Ky2;S{#,~}",
        '<meta charset="iso-8859-2">é\x01',
    ],
)
def test_odd_text_in_utf8_is_not_taken_for_another_encoding(saved, text):
    documents, tally = read(saved("a.txt", text))
    assert (documents, tally.converted) == ([text], {})


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_after_any_amount_of_ascii(saved, monkeypatch, encoding):
    monkeypatch.setattr(decoding, "CHUNK", 63)
    text = "\x1b[1mPlain words.\n" + "Plain words.\n" * 100 + "Un café au lait.\n"
    assert read(saved("a.txt", text.replace("\n", "\r\n").encode(encoding)))[0] == [text]


@pytest.mark.parametrize(
    "content", [bytes(1), bytes(100), bytes(10_000), b"The start.\n" + bytes(4096)], ids=len
)
def test_nul_bytes_are_no_text_unless_an_encoding_is_named(saved, content):
    path = saved("a.txt", content)
    with pytest.raises(InputError, match=r"a\.txt: has a run of NUL bytes"):
        read(path)
    assert read(path, encoding="utf-8")[0] == [content.decode()]


@pytest.mark.parametrize("template", ["{0}\t{1}\n", "{1}\t{0}\r\n", "{0}\t{1}\t{0}\n\n"])
@pytest.mark.parametrize(
    "texts",
    [
        ['"It opens here', "goes on", 'and closes here"', "plain"],
        ['"Yes."', '"Hello," she said.', 'a 12" record'],
        ["plain", '"never closed', "plain"],
        ["plain"] * 5 + ['"late', 'in the file"'],
    ],
)
def test_quotation_marks_are_text_in_a_tsv_that_quotes_nothing(saved, template, texts):
    content = template.format("id", "text") + "".join(template.format(*row) for row in enumerate(texts))
    documents, tally = read(saved("a.tsv", content))
    assert (documents, tally.converted["files from TSV without quoting"]) == (texts, 1)


@given(texts=st.lists(st.text('a", \n', min_size=1).map("x{}".format), min_size=1), columns=st.integers(1, 3))
@settings(deadline=None, max_examples=200, database=None)
def test_a_tsv_that_a_spreadsheet_quoted_gives_its_cells(tmp_path_factory, texts, columns):
    path = tmp_path_factory.getbasetemp() / "quoted.tsv"
    with path.open("w", newline="") as file:
        rows = [["text", "id", "label"], *([text, "1", "a"] for text in texts)]
        csv.writer(file, "excel-tab", lineterminator="\n").writerows(row[:columns][::-1] for row in rows)
    assert read(path)[0] == texts


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ('id\ttext\n1\t"def f():\n\treturn 1"\n', "def f():\n\treturn 1"),
        ('id\ttext\n1\t"a ""b""\nc\td"\n', 'a "b"\nc\td'),
        ('"id"\t"text"\n"1"\t"a\nb\tc"\n', "a\nb\tc"),
    ],
)
def test_a_quoted_tsv_cell_may_hold_lines_with_tabs(saved, content, text):
    assert read(saved("a.tsv", content))[0] == [text]


@pytest.mark.parametrize(
    "content",
    [
        '{"text": "a"}{"text": "b"}',
        '\ufeff{"text": "a"},\r\ufeff"b",\r',
        '{\n  "text": "a"\n}\n{\n  "text": "b"\n}\n',
        '{"id": 1,\n "text": "a"}\n["b"]',
        '[\n{"n": NaN, "text": "a",\n},\n{"n":-Infinity,"text":"b"},\n]',
    ],
)
def test_json_records_may_follow_one_another_in_any_way(saved, content):
    assert read(saved("a.json", content))[0] == ["a", "b"]


def test_an_array_keeps_texts_that_look_like_loose_json_and_names_its_broken_record(saved):
    texts = ['{"n": NaN,\n}', ": NaN", "\ud83dA", "last"]
    path = saved("a.json", json.dumps([{"text": text} for text in texts], indent=1))
    with pytest.raises(InputError, match=r"a\.json, record 3: .*not valid Unicode"):
        read(path)
    assert read(path, skip_bad=True)[0] == [texts[0], texts[1], "last"]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_table_stored_by_columns_is_not_taken_for_paragraphs(saved, indent):
    with pytest.raises(InputError, match=r"a\.json.*one object for each row"):
        read(saved("a.json", json.dumps({"id": [1, 2], "text": ["a", "b"]}, indent=indent)))
    pile = {"meta": {"set": "x"}, "tags": ["c", "d"], "text": ["a", "b"]}
    assert read(saved("b.json", json.dumps(pile, indent=indent)))[0] == ["a\n\nb"]


def test_a_folder_of_source_code_is_text_unless_a_corpus_lies_there(saved):
    for name in ("README.md", "a.py", "lib/b.C", "lib/c.pyc", ".hidden.py"):
        folder = saved(f"code/{name}", name).parent
    saved("code/manifest.py", '{"name": 1}')
    documents, tally = read(folder)
    assert documents == ["README.md", "a.py", "lib/b.C", '{"name": 1}']
    assert tally.skipped == {"hidden and system files": 1, "files with no corpus extension": 1}
    saved("code/book.txt", "book")
    documents, tally = read(folder)
    assert (documents, tally.skipped["files with no corpus extension"]) == (["README.md", "book"], 4)


@pytest.mark.parametrize(
    "content",
    [
        "id;text\n1;one, two\n2;three\n",
        "id\ttext\r1\tone, two\r2\tthree\r",
        'sep=,\nid,Text \n1,"one, two"\n\n2,three\n,\n',
        'My export\n\nid, text,\n1, "one, two",\n2, three,\n',
    ],
)
def test_a_spreadsheets_csv_reads_like_a_clean_one(saved, content):
    assert read(saved("a.csv", content))[0] == ["one, two", "three"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n{"text": "c"}\n', "line 3: .*not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n[1, 2]\n{"text": "c"}\n', "line 2: .*not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n{"text": "c"}\n', 'line 2: .*"body".*--text-key'),
        ("a.jsonl", '{"text": "a"}\n{"text": 5}\n{"text": "c"}\n', "line 2: .*not text"),
        ("a.jsonl", '{"text": "a"}\n{"text": "\\ud83d"}\n{"text": "c"}\n', "line 2: .*Unicode"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\xc3\xa9\xff"}\n{"text": "c"}\n', "line 2: .*Unicode"),
        ("a.csv", "id,text\n1,a\n2,b, and more\n3,c\n", "line 3: .*3 fields"),
    ],
)
def test_a_broken_record_stops_with_its_line_or_is_skipped_and_counted(saved, name, content, message):
    path = saved(name, content)
    with pytest.raises(InputError, match=f"{name}, {message}"):
        read(path)
    documents, tally = read(path, skip_bad=True)
    assert (documents, tally.skipped) == (["a", "c"], {"broken records": 1})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", '[{"text": "a"}, {"text": "b"}'),
        ("a.csv", 'id,text\n1,"never closed\n2,b\n'),
        ("a.csv", "id,kind,body\n1,text,a\n2,image,b\n"),
        ("a.txt", random.Random(0).randbytes(2000)),
        ("a.parquet", FORMATS["a.parquet"][:-20]),
        ("a.arrow", FORMATS["a.arrow"][:-20]),
        ("a.zip", zipped({"a.jsonl": JSONL})[:-30]),
        ("a.tar", tar({"a.txt": b"a", "b.txt": b"b"})[:1024]),
        ("a.tar", tar({"a.txt": b"a", "b.txt": b"b"}).replace(b"b.txt", b"c.txt")),
        *((f"a.jsonl.{kind}", compress(JSONL.encode())[:-6]) for kind, compress in COMPRESSORS.items()),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_a_cut_off_or_damaged_file_is_named_and_never_taken_for_whole(saved, name, content):
    path = saved(name, content)
    with pytest.raises(InputError, match=name):
        read(path)
    documents, tally = read(path, saved("good.txt", "good"), skip_bad=True)
    assert (documents[-1], sum(tally.skipped.values())) == ("good", 1)


def test_a_folder_is_read_in_natural_order_and_what_is_left_out_is_counted(saved):
    for name in ("10.txt", "2.TXT", "sub/1.md", ".DS_Store", "__MACOSX/._2.txt", "photo.jpg"):
        path = saved(f"my files [1] (copy)/{name}", name)
    saved("my files [1] (copy)/empty.txt", "")
    documents, tally = read(path.parent, path.parent / "1*.txt")
    assert documents == ["2.TXT", "10.txt", "sub/1.md"]
    assert tally.skipped == {
        "hidden and system files": 2,
        "files with no corpus extension": 1,
        "empty files": 1,
        "files that were named twice": 1,
    }


def test_an_archive_writes_nothing_wherever_its_names_point(saved, tmp_path):
    path = saved("in/a.tar", tar({"../outside.txt": b"a", f"{tmp_path}/absolute.txt": b"b"}))
    assert read(path)[0] == ["a", "b"]
    assert sorted(tmp_path.rglob("*")) == [path.parent, path]


def test_paragraphs_are_joined_and_another_key_can_be_named(saved):
    assert read(saved("a.jsonl", '{"body": ["one", "two"]}'), text_key="body")[0] == ["one\n\ntwo"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [(gzip.compress(JSONL.encode()), DOCUMENTS), (b'{"a" is no JSON, but only some text}', None)],
    ids=["jsonl.gz", "text"],
)
def test_standard_input_is_told_by_its_content(monkeypatch, content, expected):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert read("-")[0] == (expected or [content.decode()])


def test_a_corpus_in_a_bucket_reads_like_a_local_one():
    files.write_bytes("ram://corpus/a.zip", zipped({"a.parquet": FORMATS["a.parquet"]}))
    assert read("ram://corpus")[0] == DOCUMENTS


@given(
    documents=st.lists(st.text(min_size=1, max_size=200) | st.just('\\"🙂' * 40), min_size=1, max_size=4),
    chunk=st.integers(8, 64),
    form=st.sampled_from(["lines", "array", "pretty", "paragraphs"]),
    escaped=st.booleans(),
)
@settings(deadline=None, max_examples=60, database=None)
def test_json_reads_alike_wherever_the_chunks_end(tmp_path_factory, documents, chunk, form, escaped):
    records = [{"id": 12345.5, "url": text, "text": text, "meta": float("nan")} for text in documents]
    if form == "paragraphs":
        records, documents = [{"text": documents}], ["\n\n".join(documents)]
    values, indent = [records] if form == "array" else records, 2 if form == "pretty" else None
    parts = [json.dumps(value, ensure_ascii=escaped, indent=indent) for value in values]
    path = tmp_path_factory.getbasetemp() / "long.json"
    path.write_text("\n".join(parts), "utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "CHUNK", chunk)
        assert read(path)[0] == documents


def test_a_separator_splits_documents_even_across_reads(saved, monkeypatch):
    monkeypatch.setattr(decoding, "CHUNK", 5)
    path = saved("a.txt", "one<|endoftext|>two <|end<|endoftext|>")
    assert read(path, split_on="<|endoftext|>")[0] == ["one", "two <|end"]


def test_the_cleaners_repair_mojibake_and_wikitext():
    assert Cleaning(ftfy=True)("schÃ¶n") == "schön"
    wikitext = "Let N be 1 @,@ 000 ( a well @-@ known sum ) , it 's fine ."
    assert Cleaning(wikitext=True)(wikitext) == "Let N be 1,000 (a well-known sum), it's fine."


@pytest.mark.parametrize(
    ("last", "texts"), [('"No" she said', ['"Yes"', '"No" she said']), ('"A ""B"""', ["Yes", 'A "B"'])]
)
def test_a_tsvs_last_row_decides_how_its_first_is_read(saved, last, texts):
    cells = ["plain", '"Yes"', *["plain"] * 5000, last]
    path = saved("a.tsv", "id\ttext\n" + "".join(f"{n}\t{cell}\n" for n, cell in enumerate(cells)))
    found = read(path)[0]
    assert found == ["plain", texts[0], *["plain"] * 5000, texts[1]]
