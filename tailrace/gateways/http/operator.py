"""What a route needs that the gateway answers by itself, with the operator's commands. See `operator_routes.py`."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec

from tailrace.ipc.commands import OperatorCommand, Result
from tailrace.ipc.settings import Settings

T = TypeVar("T")
Operate = Callable[[OperatorCommand], Awaitable[Result]]


class OperatorError(ValueError):
    """A refusal with a status of its own. Any other `ValueError` is a 400."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Answer(NamedTuple):
    data: bytes
    content_type: str = "application/json"


def json_answer(value: object) -> Answer:
    return Answer(msgspec.json.encode(value))


@dataclass(frozen=True)
class Operator:
    """The engine, as the gateway may command it."""

    settings: Settings
    model_folder: str
    operate: Operate


@dataclass(frozen=True)
class OperatorCall:
    """One request to an operator's route."""

    operator: Operator
    arguments: dict[str, str]  # the query's, and the named groups of the route's path
    body: bytes

    def read(self, schema: type[T]) -> T:
        """The fields of the JSON body, if there is one, and the `arguments`, as one record."""
        fields = msgspec.json.decode(self.body, type=dict[str, Any]) if self.body.strip() else {}
        return msgspec.convert(fields | self.arguments, schema, strict=False)

    async def run(self, command: OperatorCommand) -> Result:
        result = await self.operator.operate(command)
        if result.error:
            raise OperatorError(result.error_status, result.error)
        return result


@dataclass(frozen=True)
class OperatorRoute:
    method: Literal["GET", "POST", "DELETE"]
    path: str  # a regular expression
    switches: tuple[str, ...]  # the settings that must all be on
    handler: Callable[[OperatorCall], Awaitable[Answer]]
