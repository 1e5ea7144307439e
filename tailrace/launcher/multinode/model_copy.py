"""How hosts or engines tell that they have one model: two fine-tunes can have the same config.json, sizes and headers.

Files on a shared file system are the same files, which their stamps show. Others are compared by all of their bytes.
"""

import hashlib
import os
import re
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from tailrace.ipc.checkpoint import QUANTIZATION_FILES, find_files, weight_files
from tailrace.ipc.model import ModelInfo
from tailrace.ipc.nodes import FileStamp
from tailrace.ipc.pooling import Pooling
from tailrace.ipc.settings import Settings
from tailrace.launcher.hub import VOCABULARY_FILES
from tailrace.launcher.model import reads_weights

_HUB_BLOB = re.compile(r"(?:\.\./)+blobs/([0-9a-f]{64})")  # the hub's cache names a large file by its SHA-256
_NUM_READERS = 8
_TOKENIZER, _DRAFT = "tokenizer's ", "draft model's "


class ModelCopy:
    """The files that this host's ranks compute from, as they were at the launch. A fault in one is a ValueError."""

    def __init__(self, model: ModelInfo, settings: Settings) -> None:
        self._paths = _of_model(model.folder, model.pooling, settings)
        if settings.data_parallel_size > 1 and not settings.replay:
            self._paths |= _of_rank_0(model, settings)
        self._has_weights = reads_weights(settings)
        self.stamps = {name: _stamp(path) for name, path in self._paths.items()}
        self._readers = ThreadPoolExecutor(_NUM_READERS, "digest")
        self._digests: dict[str, Future[str]] = {}

    def in_doubt(self, theirs: dict[str, FileStamp], *, has_rank_0: bool) -> list[str]:
        """The files that are not known to be the same on another host. Without weights here, its own do not count."""
        names = self.stamps.keys() | theirs.keys() if self._has_weights else self.stamps.keys()
        read_there = (name for name in names if has_rank_0 or not name.startswith((_TOKENIZER, _DRAFT)))
        return sorted(name for name in read_there if self.stamps.get(name) != theirs.get(name))

    def digests(self, names: Iterable[str]) -> dict[str, str] | None:
        """None until they are all known. Each file is read once, on a thread, which may take minutes."""
        wanted = [name for name in names if name in self._paths]
        self._digests |= {name: self._readers.submit(self._read, name) for name in wanted if name not in self._digests}
        if not all(self._digests[name].done() for name in wanted):
            return None
        return {name: self._digests[name].result() for name in wanted}

    def exact_digest(self) -> str:
        """Of all the files together. It blocks while they are read."""
        return hashlib.sha256(" ".join(sorted(self._readers.map(self._read, self._paths))).encode()).hexdigest()

    def close(self) -> None:
        self._readers.shutdown(wait=False, cancel_futures=True)

    def _read(self, name: str) -> str:
        path = self._paths[name]
        try:
            if path.is_symlink() and (blob := _HUB_BLOB.fullmatch(os.readlink(path))):
                digest = blob[1]
            else:
                with path.open("rb") as file:
                    digest = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise ValueError(f"cannot read {path}: {error.strerror}") from None
        now, then = _stamp(path), self.stamps[name]
        if (now.size, now.written_ns) != (then.size, then.written_ns):
            raise ValueError(f"{path} has been written since the launch")
        return digest


def _of_model(folder: str, pooling: Pooling | None, settings: Settings) -> dict[str, Path]:
    paths = find_files(folder, ["config.json", *QUANTIZATION_FILES])
    if reads_weights(settings):
        stages = [stage.path for stage in pooling.dense_stages] if pooling else []
        paths += [path for part in ("", *stages) for path in weight_files(Path(folder, part))]
    return {os.path.relpath(path, folder): path for path in paths}


def _of_rank_0(model: ModelInfo, settings: Settings) -> dict[str, Path]:
    """It compiles grammars against the vocabulary, and drafts."""
    folder = model.tokenizer_folder
    vocabulary = find_files(folder, ["tokenizer.json"]) or find_files(folder, VOCABULARY_FILES)
    draft = _of_model(model.draft_folder, None, settings) if model.draft_folder else {}
    return {_TOKENIZER + path.name: path for path in vocabulary} | {_DRAFT + name: path for name, path in draft.items()}


def _stamp(path: Path) -> FileStamp:
    try:
        state = path.stat()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    return FileStamp(state.st_size, state.st_mtime_ns, state.st_ctime_ns, state.st_ino)
