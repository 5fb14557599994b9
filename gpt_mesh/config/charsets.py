"""Which encoding a user's bytes are in."""

import codecs

# UTF-16, UTF-32 and ISO-2022 can pass for UTF-8, but not without these.
_CONTROLS = bytes([*range(8), *range(0x0E, 0x20)])
_PASS_FOR_UTF8 = ("utf-16", "utf-32", "iso2022")


def encoding_of(sample: bytes) -> str:
    """UTF-8 if it is that, even with a few damaged bytes, and else what chardet finds."""
    is_utf8 = reads_as_utf8(sample)
    if is_utf8 and not has_controls(sample):
        return "utf-8-sig" if sample.startswith(codecs.BOM_UTF8) else "utf-8"
    import chardet

    # With this it names Windows-1252 for Latin-1, so that a curly quote may come after the sample.
    found = codecs.lookup(chardet.detect(sample, should_rename_legacy=True)["encoding"] or "utf-8").name
    return "utf-8" if is_utf8 and not found.startswith((*_PASS_FOR_UTF8, "utf-8")) else found


def reads_as_utf8(sample: bytes) -> bool:
    """Whether it has no more faults than characters that only UTF-8 explains.

    chardet takes a single invalid byte as proof of a code page, which would garble all the rest.
    """
    text = sample.decode(errors="replace")
    faults = text.count("\ufffd") - sample.count("\ufffd".encode())
    return faults <= len(text) - len(text.encode("ascii", "ignore")) - faults


def has_controls(sample: bytes) -> bool:
    return len(sample.translate(None, _CONTROLS)) < len(sample)
