"""A host's copy of the weights that have replaced those of the launch, in the engine's private folder.

Trainers write each step's weights over the last, or delete them once they are loaded. New ranks load this copy, so a
stream goes on with the same weights whatever has become of their folder.
"""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path

from tailrace.engine.weights import FLOATS, Checkpoint
from tailrace.ipc.checkpoint import (
    QUANTIZATION_FILES,
    find_files,
    quantization_config,
    read_config,
    text_config,
    weight_files,
    weights_digest,
    weights_stamp,
)
from tailrace.ipc.control import Start
from tailrace.ipc.plans import NewWeights

_REPLICA_FOLDERS = "replica-*"
_CONFIG_FILES = ("config.json", *QUANTIZATION_FILES)
_FIXED_KEYS = ("model_type", "auto_map", "quant_method")
_SIZE_KEY = re.compile("size|dim|head|layers|experts|positions|position_embeddings|rank|window")
_KEPT_FILES = ("*processor_config.json", "*.py")  # never taken from a new folder, so no request brings code


class WeightStore:
    """The ranks of a replica on one host have one each, on the same files, and replicas share those by hard links.

    Whatever is wrong with a folder is a ValueError.
    """

    def __init__(self, start: Start) -> None:
        self._root, self._launch_folder = Path(start.folder, "weights"), start.model.folder
        own = Path(start.folder)
        self._host_folder = own.parent if own.match(_REPLICA_FOLDERS) else own
        self._stages = [stage.path for stage in start.model.pooling.dense_stages] if start.model.pooling else []
        self._current = self._root / "current"
        self.number = int(os.readlink(self._current)) if self._current.is_symlink() else 0  # of those in use
        self._starts_dummy = start.settings.load_format == "dummy"
        self._launch_stamp = Path(start.folder, f"launch-stamp-{start.index}")

    @property
    def folder(self) -> str:
        return str(self._root / str(self.number)) if self.number else self._launch_folder

    @property
    def is_dummy(self) -> bool:
        return self._starts_dummy and not self.number

    def check_unchanged(self) -> None:
        """Around a read of the weights in use. Those of the launch are not copied, as most engines read them once."""
        if self.number or self.is_dummy:
            return
        stamp = fingerprint(self.folder)
        if not self._launch_stamp.is_symlink():
            self._launch_stamp.symlink_to(stamp)  # a link is written whole or not at all
        elif os.readlink(self._launch_stamp) != stamp:
            raise ValueError(
                f"the weights or config in {self.folder} have been written since the launch: reload or restart"
            )

    def fetch(self, new: NewWeights) -> str:
        """The folder of their copy, which the first rank to ask makes."""
        copy, unfinished = self._root / str(new.number), self._root / "unfinished"
        with self._locked():
            if not copy.exists():
                try:
                    if not self._link_siblings_copy(new, unfinished):
                        self._copy(new, unfinished)
                    unfinished.rename(copy)
                except OSError as error:
                    raise ValueError(f"cannot copy {new.folder} to {self._root}, which TMPDIR sets: {error}") from None
                finally:
                    shutil.rmtree(unfinished, ignore_errors=True)
        return str(copy)

    def keep(self) -> None:
        """From now on, new ranks start with the weights in use. All other copies go.

        On a full disk nothing changes, and nothing is lost: new ranks then start with older weights, and are told.
        """
        with suppress(OSError), self._locked():
            if self.number:
                (link := self._root / "next").unlink(missing_ok=True)
                link.symlink_to(str(self.number))
                link.rename(self._current)
            for other in self._root.iterdir():
                if other.name != str(self.number) and not other.is_symlink():
                    shutil.rmtree(other, ignore_errors=True)

    def _link_siblings_copy(self, new: NewWeights, copy: Path) -> bool:
        """A number means the same weights in every replica."""
        for theirs in self._host_folder.glob(f"{_REPLICA_FOLDERS}/{self._root.name}/{new.number}"):
            try:
                shutil.copytree(theirs, copy, copy_function=os.link)
                return True
            except OSError:  # the file system has no hard links
                shutil.rmtree(copy, ignore_errors=True)
        return False

    def _copy(self, new: NewWeights, copy: Path) -> None:
        source, present = Path(new.folder), Path(self.folder)
        _check_stamp(new)
        configured = source if (source / "config.json").exists() else present
        _check_same_kind(_kind(configured), _kind(present))
        for part in ("", *self._stages):
            _check_numbers(Checkpoint(source / part))
            (copy / part).mkdir(parents=True, exist_ok=True)
            for index, path in enumerate(weight_files(source / part)):  # renamed, since an index may name any path
                shutil.copyfile(path, copy / part / f"{index:05}.safetensors")
        for path in (*find_files(configured, _CONFIG_FILES), *find_files(present, _KEPT_FILES)):
            shutil.copyfile(path, copy / path.name)
        _check_stamp(new)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._root.mkdir(exist_ok=True)
        with (self._host_folder / "weights.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def fingerprint(folder: str, dummy: bool = False) -> str:
    """Of all that a load reads. Samples of the weights are in it, since a copy may keep a file's size and time."""
    weights = () if dummy else (weights_stamp(folder), weights_digest(folder))
    return sha256(ascii((read_config(folder), quantization_config(folder), weights)).encode()).hexdigest()


def _check_stamp(new: NewWeights) -> None:
    if weights_stamp(new.folder) != new.stamp:
        raise ValueError(f"the files in {new.folder} have changed since the reload was asked for, or differ by host")


def _kind(folder: Path) -> dict[str, object]:
    """What the workers, the cache, the adapters and the choice of code were set up for."""
    config = text_config(read_config(folder)) | {"quant_method": quantization_config(folder).get("quant_method")}
    sizes = {key: value for key, value in config.items() if type(value) is int and _SIZE_KEY.search(key)}
    return {key: config.get(key) for key in _FIXED_KEYS} | sizes


def _check_same_kind(new: dict[str, object], old: dict[str, object]) -> None:
    """A size that only one states is passed over, since transformers writes the defaults out when it saves."""
    if key := next((key for key in old if new.get(key, old[key]) != old[key]), None):
        raise ValueError(f"it holds another kind of model: its {key} is {new[key]}, not {old[key]}")


def _check_numbers(checkpoint: Checkpoint) -> None:
    """A training run that diverged would fail every request. Only a scalar, such as a bound, may be infinite."""
    for name in checkpoint.names:
        if (tensor := checkpoint.view(name)).dtype in FLOATS and tensor.numel():
            low, high = tensor.aminmax()
            if low.isnan() or (tensor.ndim and not (low.isfinite() and high.isfinite())):
                raise ValueError(f"tensor {name} holds NaN or infinity")
