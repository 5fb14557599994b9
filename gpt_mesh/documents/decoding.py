"""Turning a file's bytes into text and lines."""

import codecs
import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import IO

from gpt_mesh.config.charsets import encoding_of, has_controls, reads_as_utf8
from gpt_mesh.documents.reading import OR_NAME_ENCODING, BrokenInput, Reading

CHUNK = 1 << 20
_BOMS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_NOT_PLAIN = re.compile(rb"[^\t-\r -~]")
_CONTEXT = 1024  # What is kept of the ASCII before the first other byte. chardet reads only a sample's start.


def decode(stream: IO[bytes], name: str, reading: Reading) -> Iterator[str]:
    """The text in chunks that split no CRLF. Invalid bytes become lone surrogates, for readers to locate."""
    chunk = stream.read(CHUNK)
    encoding = json.detect_encoding(chunk) if chunk.startswith(_BOMS) else reading.options.encoding
    newlines, decoder, line = io.IncrementalNewlineDecoder(None, translate=False), None, 1
    is_code_page = False
    try:
        while chunk:
            # Plain ASCII reads the same in UTF-8 and in code pages, so the choice waits for another byte.
            if decoder is None and (encoding or not chunk.isascii() or has_controls(chunk)):
                if not encoding:
                    encoding = _detect(chunk := chunk + stream.read(CHUNK), name, reading)
                    is_code_page = bool(encoding and not encoding.startswith("utf"))
                decoder = codecs.getincrementaldecoder(encoding)("surrogateescape") if encoding else None
            elif is_code_page and not chunk.isascii() and reads_as_utf8(chunk):
                problem = f"the text is UTF-8 after this line, but not before. Repair it{OR_NAME_ENCODING}."
                raise BrokenInput(f"{name}, line {line}", problem)
            yield (text := newlines.decode(decoder.decode(chunk) if decoder else chunk.decode()))
            chunk, line = stream.read(CHUNK), line + text.count("\n")
        yield newlines.decode(decoder.decode(b"", final=True) if decoder else "", final=True)
    except UnicodeDecodeError as error:
        line += error.object[: error.start].count(b"\n")
        problem = f"the text is not valid {encoding}. Save the file as UTF-8{OR_NAME_ENCODING}."
        raise BrokenInput(f"{name}, line {line}", problem) from None


def _detect(sample: bytes, name: str, reading: Reading) -> str | None:
    """None if it is still only ASCII. The report names any choice but UTF-8."""
    first = found.start() if (found := _NOT_PLAIN.search(sample)) else 0
    encoding = encoding_of(sample[max(0, first - _CONTEXT) // 4 * 4 :])
    if encoding != "utf-8":
        reading.tally.convert(
            f"files from {encoding.replace('cp125', 'Windows-125').replace('_', '-')}", name
        )
    return None if encoding == "utf-8" and sample.isascii() else encoding


def without_crlf(chunks: Iterable[str], name: str, reading: Reading) -> Iterator[str]:
    """Turns CRLF into LF if the first chunk has no other line end. Otherwise a CR is part of the text."""
    converts = False
    for index, chunk in enumerate(chunks):
        if not index and not reading.options.keep_crlf and 0 < chunk.count("\r\n") == chunk.count("\n"):
            reading.tally.convert("files from CRLF line ends", name)
            converts = True
        yield chunk.replace("\r\n", "\n") if converts else chunk


def lines_of(chunks: Iterable[str], name: str, limit: int) -> Iterator[str]:
    """Lines with their ends, which may be LF, CRLF or CR. `limit` is in characters."""
    line = ""
    for chunk in chunks:
        for part in io.StringIO(chunk, newline=""):
            line += part
            if len(line) > limit:
                raise BrokenInput(name, f"a line has over {limit:,} characters. Save such text as .txt.")
            if part[-1] in "\r\n":
                yield line
                line = ""
    yield from filter(None, [line])
