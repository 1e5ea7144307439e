"""What the owner of an engine may do to it between the steps of training. The names are vLLM's."""

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import msgspec

from tailrace.ipc import commands
from tailrace.ipc.commands import EngineState, PauseMode, SleepPart
from tailrace.ipc.settings import Settings
from tailrace.operating import reload_command, server_info

Tensors = Mapping[str, Any] | Iterable[tuple[str, Any]]


class Maintenance:
    """A base of `LLM`. Each call returns when the engine has carried it out."""

    _settings: Settings
    _model_folder: str
    _operate: Callable[[commands.OperatorCommand], commands.Result]

    def pause_generation(self, *, mode: PauseMode = "abort", clear_cache: bool = True) -> None:
        """Open requests fail ("abort"), finish first ("wait"), or stand still ("keep"). Only "keep" takes new ones."""
        self._state(commands.Pause(mode, clear_cache))

    def resume_generation(self) -> None:
        self._state(commands.Resume())

    def is_paused(self) -> bool:
        return self._state(commands.ReadEngineState()).is_paused

    def sleep(self, level: Literal[1, 2] = 1, mode: PauseMode = "abort") -> None:
        """Pauses, and frees the KV cache. The weights are freed too at level 2, and always on a GPU."""
        self._state(commands.Sleep(level, mode))

    def wake_up(self, tags: list[SleepPart] | None = None) -> None:
        self._state(commands.WakeUp(tags))

    def is_sleeping(self) -> bool:
        return self._state(commands.ReadEngineState()).is_sleeping

    def reset_prefix_cache(self) -> bool:
        self._operate(commands.ResetPrefixCache())
        return True

    def reload_weights(
        self, weights: str | os.PathLike[str] | Tensors | None = None, *, version: str | None = None
    ) -> str:
        """From a folder, by default the launch's; or from all of a model's tensors by name, such as its `state_dict()`.

        Returns their version. After an error, the engine serves the weights that it had.
        """
        if weights is None or isinstance(weights, str | os.PathLike):
            return self._state(
                reload_command(self._model_folder if weights is None else weights, version)
            ).weight_version
        with tempfile.TemporaryDirectory(prefix="tailrace-weights-") as folder:
            _save(weights, folder)
            return self.reload_weights(folder, version=version)

    def server_info(self) -> dict[str, Any]:
        """The body of /server_info."""
        return server_info(self._settings, self._state(commands.ReadEngineState()))

    def _state(self, command: commands.MaintenanceCommand) -> EngineState:
        # A command that the router could not decode would get no answer.
        state = self._operate(msgspec.convert(msgspec.to_builtins(command), type(command)))
        assert isinstance(state, EngineState)
        return state


def _save(weights: Tensors, folder: str) -> None:
    """A file for each, so that tied tensors may share memory, and one tensor at a time is copied from a GPU."""
    from safetensors.torch import save_file

    names = set()
    for name, tensor in weights.items() if isinstance(weights, Mapping) else weights:
        if name in names:
            raise ValueError(f"the weights were not replaced: tensor {name} is given twice")
        names.add(name)
        save_file({name: tensor.detach().cpu().contiguous()}, os.path.join(folder, f"{len(names)}.safetensors"))
    if not names:
        raise ValueError("the weights were not replaced: no tensor is given")
