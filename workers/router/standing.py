"""The operator's commands that still stand: the fewest that bring a new scheduler to the state of the others.

They keep their ids. An id names the ranks' copy of an adapter or of weights, so a command that is given again reads
no folder of the operator's a second time.
"""

from msgspec.structs import replace

from tailrace.ipc import commands

PauseCommand = commands.Pause | commands.Resume | commands.Sleep | commands.EndWait | commands.WakeUp


class Standing:
    """The adapters that are loaded, the last reload of the weights, and any pause, each as the command that made it."""

    def __init__(self) -> None:
        self._adapters: dict[str, commands.LoadAdapter] = {}  # by name
        self._weights: list[commands.ReloadWeights] = []  # the last reload, if there was one
        self._pauses: list[PauseCommand] = []  # since the engine was last seen running

    @property
    def by_id(self) -> dict[int, commands.SchedulerCommand]:
        standing: list[commands.SchedulerCommand] = [*self._adapters.values(), *self._weights, *self._pauses]
        return {command.id: command for command in standing}

    @property
    def adapter_folders(self) -> dict[str, str]:
        return {name: command.folder for name, command in self._adapters.items()}

    def note_given(self, command: commands.SchedulerCommand) -> None:
        """A pause takes effect as it arrives, even if it fails later."""
        if isinstance(command, PauseCommand):
            self._pauses.append(command)

    def note_failure(self, command: commands.SchedulerCommand) -> None:
        """On every replica. The operator has been told that the engine still sleeps, so no new scheduler may wake."""
        if isinstance(command, commands.WakeUp):
            self._pauses = [pause for pause in self._pauses if pause.id != command.id]

    def note_success(self, command: commands.SchedulerCommand, result: commands.Result) -> None:
        """On any replica. To note it again, with those that came after it, changes nothing."""
        if isinstance(command, commands.LoadAdapter):
            self._adapters[command.name] = command
        elif isinstance(command, commands.UnloadAdapter):
            self._adapters.pop(command.name, None)
        elif isinstance(result, commands.EngineState):
            if isinstance(command, commands.ReloadWeights):
                self._weights = [replace(command, ordinal=result.num_reloads)]
            if not result.is_paused:
                self._pauses = [pause for pause in self._pauses if pause.id > command.id]
