"""A script that renders chat templates. A request is lines of JSON: a header, and then one for each job.

Jinja's sandbox keeps a template from Python's internals, but not from using up time or memory. A process
of its own can be given limits on both. It imports nothing of gpt-mesh, so that it starts quickly.
"""

import contextlib
import datetime
import faulthandler
import functools
import json
import signal
import sys
import time
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

_DICT_ATTRIBUTES = frozenset(dir(dict))


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Jinja gets to `message.role` by way of an exception, which is much of a template's time."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def make_globals(self, d: Any) -> dict[str, Any]:
        """Each rendering copies them, which is slow from Jinja's own chain of mappings."""
        return dict(self.globals)

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        """Jinja's own answer would print as nothing."""
        raise jinja2.sandbox.SecurityError(f'it reaches for "{attribute}", which is not allowed')


class _Generation(jinja2.ext.Extension):
    """Accepts transformers' `{% generation %}` blocks, which change no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's filter, this escapes no HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@functools.lru_cache(8)
def _compiled(source: str) -> jinja2.Template:
    sandbox = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda format: datetime.datetime.now().strftime(format)
    return sandbox.from_string(source)


class _Timer:
    """Ends the process even in the middle of one long operation, such as 9 ** 9 ** 9."""

    _SLACK = 0.1  # Setting it starts a thread, so one setting serves the renderings of this many seconds.

    def __init__(self, seconds: int) -> None:
        self._seconds, self._good_until = seconds, 0.0

    def restart(self) -> None:
        if (now := time.monotonic()) >= self._good_until:
            faulthandler.dump_traceback_later(self._seconds + self._SLACK, exit=True)
            self._good_until = now + self._SLACK

    def stop(self) -> None:
        faulthandler.cancel_dump_traceback_later()
        self._good_until = 0.0


def _answer(header: dict[str, Any], job: list[Any], most_characters: int, timer: _Timer) -> list[str] | str:
    """A text for each of the job's cuts, or the reason for having none."""
    source, messages, tools, cuts = job
    texts = []
    try:
        for stop, prompts in cuts:
            timer.restart()
            text = _compiled(header["sources"][source]).render(
                header["variables"], messages=messages[:stop], tools=tools, add_generation_prompt=prompts
            )
            if len(text) > most_characters:
                return "it writes too much text"
            text.encode()  # Raises for half of a surrogate pair.
            texts.append(text)
    except MemoryError:
        return "it takes too much memory"
    except jinja2.TemplateSyntaxError as error:
        return f"line {error.lineno}: {error.message}"
    except Exception as error:
        return f"{error!s:.300}"
    return texts


def main() -> None:
    seconds, most_bytes, most_added = map(int, sys.argv[1:])
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent.
    with contextlib.suppress(ImportError, ValueError, OSError):  # Not every system has this limit.
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (most_bytes, most_bytes))
    timer = _Timer(seconds)
    for line in sys.stdin:
        header, answers = json.loads(line), []
        # The parent reads nothing until it has written all, so no answer may come before that.
        for job in [sys.stdin.readline() for _ in range(header["jobs"])]:
            answers.append(json.dumps(_answer(header, json.loads(job), most_added + 4 * len(job), timer)))
        timer.stop()
        print(*answers, sep="\n", flush=True)


if __name__ == "__main__":
    main()
