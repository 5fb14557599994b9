"""Files on the Hugging Face hub. A repository is `NAME` or `NAME@REVISION`, and all its files come from one commit."""

import contextlib
import logging
import re
from pathlib import Path

PREFIX = "hf:"
_commits: dict[Path, str] = {}  # Another program may move the cache's branch while we read.


class Unreachable(OSError):
    """The hub gave no answer at all, as when the machine is offline."""


class NotFound(OSError):
    """A 404 that does not say whether the file or the repository is missing, as mirrors give."""


def is_name(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w.-]*(/\w[\w.-]*)*)?", name) is not None


def resolve(repository: str) -> tuple[str, str]:
    """The name, and the commit that the cache has for the revision; before the first download, the revision."""
    from huggingface_hub.constants import HF_HUB_CACHE

    name, _, revision = repository.partition("@")
    branch = Path(HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "refs", revision or "main")
    if branch not in _commits:
        with contextlib.suppress(OSError):
            _commits[branch] = branch.read_text().strip()
    return name, _commits.get(branch) or revision or "main"


def pinned(model: str) -> str:
    """`hf:NAME` with its commit, if that is known."""
    name, revision = resolve(model.removeprefix(PREFIX))
    return model if revision == "main" else f"{PREFIX}{name}@{revision}"


def is_cached(repository: str, name: str) -> bool:
    import huggingface_hub

    repository, revision = resolve(repository)
    return isinstance(huggingface_hub.try_to_load_from_cache(repository, name, revision=revision), str)


def download(repository: str, name: str) -> str | None:
    """The file's local path, or None if the repository has no such file. Raises `OSError` with the reason."""
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    repository, revision = resolve(repository)
    try:
        # The cached copy comes first: it works offline, and keeps a run's ids and weights from changing.
        path = huggingface_hub.try_to_load_from_cache(repository, name, revision=revision)
        path = path or huggingface_hub.hf_hub_download(repository, name, revision=revision)
    except Exception as error:  # Each version of the client raises its own HTTP library's errors.
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            return None
        cause = error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        reason = re.split(r"\n|\.\s", str(cause).strip())[0][:100]
        if status is None and isinstance(error, LocalEntryNotFoundError):
            raise Unreachable(reason) from None
        raise (NotFound if status == 404 else OSError)(reason) from None
    return path if isinstance(path, str) else None
