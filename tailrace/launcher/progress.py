"""Progress bars on standard error. They show only on a terminal, and only for work that takes a while."""

from typing import Any

from tqdm.asyncio import tqdm

from tailrace.ipc.control import Control, Progress
from tailrace.launcher.child import Child
from tailrace.launcher.supervisor import Observer

_QUIET: dict[str, Any] = {"delay": 0.5, "leave": False, "disable": None}


class DownloadBar(tqdm):  # type: ignore[type-arg]
    """The bar that the hub's library draws while it downloads a model."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.pop("name", None)
        super().__init__(*arguments, **options | _QUIET)

    def display(self, *arguments: Any, **options: Any) -> Any:
        """The hub redraws its bars despite the delay, even when it has nothing to download."""
        return super().display(*arguments, **options) if self.n else None


class LoadingBar(Observer):
    """Shows how much of the weights rank 0 has loaded."""

    def __init__(self) -> None:
        self._bar: Any = None

    def on_message(self, child: Child, message: Control) -> None:
        if isinstance(message, Progress) and child.index == 0:
            self._show(message.done, message.total)

    def _show(self, done: int, total: int) -> None:
        if self._bar is None:
            options: dict[str, Any] = {"bar_format": "Loading {percentage:3.0f}%|{bar}| {elapsed}", **_QUIET}
            self._bar = tqdm(total=total, **options)
        self._bar.total = total
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
