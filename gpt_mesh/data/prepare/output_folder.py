"""The folder that `tokenize` writes. Work is staged beside the result, which appears only when complete."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

import filelock

from gpt_mesh import files
from gpt_mesh.data.cache import cache_path
from gpt_mesh.data.formats import manifest
from gpt_mesh.data.formats.manifest import Manifest, Shard, SplitName, read_manifest
from gpt_mesh.data.prepare.shard_writer import staged_path
from gpt_mesh.documents.archives.budget import OverBudget
from gpt_mesh.documents.inputs import absolute
from gpt_mesh.errors import InputError
from gpt_mesh.tokenizer import Tokenizer, load_tokenizer

STAGING_SUFFIX = ".unfinished"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


class OutputFolder:
    def __init__(self, path: str, name: str, tokenizer: Tokenizer, overwrite: bool) -> None:
        if files.exists(path) and not files.is_dir(path):
            raise InputError(f"--output-dir: {path} is a file. Give a folder.")
        self.path, self._name, self._tokenizer, self._overwrite = path, name, tokenizer, overwrite
        self.staging = files.join(path, name + STAGING_SUFFIX)
        files.refuse_link(self.staging)
        self.state_path = files.join(self.staging, "state.json")
        self._staged_manifest = files.join(self.staging, manifest.NAME)
        self._is_shard = re.compile(re.escape(name) + r"(_[\d_]+\.tfrecords|_\d+\.bin|\.tail)").fullmatch

    def owns(self, path: str) -> bool:
        """Whether a path is output, which must not be read as input when the folders overlap."""
        (folder, name), own = os.path.split(absolute(path)), absolute(self.path)
        if self._is_shard(name) and folder in (own, files.join(own, "eval")):
            return True
        if folder == own:
            return name in _TOKENIZER_FILES or name.endswith(STAGING_SUFFIX) or manifest.is_manifest(path)
        return folder == absolute(self.staging)

    @contextlib.contextmanager
    def locked(self, wait: bool) -> Iterator[None]:
        """Keeps a second run on this machine out, and completes the last steps of one that was killed."""
        lock = filelock.FileLock(cache_path("locks", absolute(self.staging)), blocking=wait)
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(lock)
            except filelock.Timeout:
                raise InputError(f"{self.path}: another run is writing here. Wait for it to end.") from None
            except OSError:
                pass  # A read-only home folder should not stop the work.
            if files.exists(self._staged_manifest):
                self._move_into_place()
            yield

    @contextlib.contextmanager
    def staged(self) -> Iterator[None]:
        """A failure leaves behind only what a later run can go on from."""
        self._replaced()
        is_new = not files.exists(self.path)
        try:
            files.make_dirs(self.staging)
        except OSError as error:
            raise InputError(f"{self.path}: cannot be written ({error.strerror or error}).") from None
        if self._overwrite and files.exists(self.state_path):
            files.remove(self.state_path)
        try:
            yield
        except BaseException as error:
            can_go_on = files.exists(self.state_path) or files.exists(self._staged_manifest)
            if not can_go_on or isinstance(error, OverBudget):
                files.remove(self.staging)
                if is_new and files.is_dir(self.path) and not files.list_dir(self.path):
                    files.remove(self.path)
            raise

    def publish(self, values: dict[str, Any], shards: dict[SplitName, list[Shard]]) -> Manifest:
        for path in self._replaced():
            files.remove(path)
        if not self._has_tokenizer():
            self._tokenizer.save(self.path)
        files.write_bytes(self._staged_manifest, manifest.to_json(values, shards))
        return self._move_into_place()

    def _move_into_place(self) -> Manifest:
        for split, shards in read_manifest(self._staged_manifest).shards.items():
            for index, shard in enumerate(shards):
                if not self._is_shard(shard.file.removeprefix("eval/")):
                    raise InputError(f"{self.staging}: lists {shard.file}, which is no shard. Remove it.")
                if files.exists(source := staged_path(self.staging, split, index)):
                    files.make_dirs(os.path.dirname(target := files.join(self.path, shard.file)))
                    files.rename(source, target)
        if files.exists(self.state_path):
            files.remove(self.state_path)
        if files.exists(target := files.join(self.path, manifest.NAME)):
            target = files.join(self.path, f"{self._name}.{manifest.NAME}")
        files.rename(self._staged_manifest, target)
        if files.exists(self.staging):
            files.remove(self.staging)
        return read_manifest(target)

    def _replaced(self) -> list[str]:
        """The files in the way of the result. There must be none, unless the user asked to overwrite."""
        manifests = manifest.manifests_in(self.path)
        paths = [found.path for found in manifests if found.name == self._name]
        for folder in (self.path, files.join(self.path, "eval")):
            paths += [files.join(folder, name) for name in files.list_dir(folder) if self._is_shard(name)]
        if not self._has_tokenizer():
            if other := next((found for found in manifests if found.name != self._name), None):
                raise InputError(f"{other.path}: was written with another tokenizer. Use another folder.")
            paths += [path for name in _TOKENIZER_FILES if files.exists(path := files.join(self.path, name))]
        if paths and not self._overwrite:
            fix = "Use another --output-dir, or add --overwrite to replace it."
            raise InputError(f"{paths[0]}: is already there, from other input or settings. {fix}")
        return paths

    def _has_tokenizer(self) -> bool:
        with contextlib.suppress(InputError):
            if files.is_file(files.join(self.path, "tokenizer.json")):
                return load_tokenizer(self.path).fingerprint == self._tokenizer.fingerprint
        return False
