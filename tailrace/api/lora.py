"""LoRA adapters from Python. As in vLLM, a request names a folder, and the engine loads it when it first meets it."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from tailrace.ipc.commands import LoadAdapter, OperatorCommand, UnloadAdapter
from tailrace.ipc.settings import Settings
from tailrace.launcher.model import find_adapter


@dataclass(frozen=True)
class LoRARequest:
    """Picks an adapter for a request. Without a path, `lora_name` is that of one which the engine already has.

    A folder is read once for each name and id, so new weights in the same folder need a new `lora_int_id`.
    """

    lora_name: str
    lora_int_id: int = 0
    lora_path: str | os.PathLike[str] = ""
    base_model_name: str | None = None  # a label, as in vLLM


class OwnAdapters:
    """Those that an `LLM` has loaded for `LoRARequest`s.

    Each gets a name in the engine that is never used again. Were it the user's, a request that still waits on this side
    would run with whichever weights had that name by the time that it was sent.
    """

    def __init__(self, settings: Settings, operate: Callable[[OperatorCommand], object]) -> None:
        self._settings, self._operate = settings, operate
        self._names: dict[tuple[str, int, str], str] = {}
        self._numbers = count(1)
        self._lock = threading.RLock()

    def name_of(self, request: LoRARequest) -> str:
        if not self._settings.enable_lora:
            raise ValueError("lora_request needs an LLM that was made with enable_lora=True")
        if not request.lora_path:
            return request.lora_name
        with self._lock:
            if (key := _key(request)) not in self._names:
                name = f"{request.lora_name}#{next(self._numbers)}"
                self._operate(LoadAdapter(name, find_adapter(os.fspath(request.lora_path), self._settings)))
                self._names[key] = name
            return self._names[key]

    def unload(self, request: LoRARequest) -> None:
        if not request.lora_path:
            self._operate(UnloadAdapter(request.lora_name))
        elif name := self._names.pop(_key(request), None):
            self._operate(UnloadAdapter(name))


def _key(request: LoRARequest) -> tuple[str, int, str]:
    return request.lora_name, request.lora_int_id, os.path.abspath(request.lora_path)
