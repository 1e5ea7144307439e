"""The loop of `tailrace chat`, and its two ways to reach a model."""

import http.client
import sys
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import msgspec

from tailrace.cli.answer import Answer
from tailrace.cli.client_options import CHAT, Json, as_json
from tailrace.errors import EngineError, RequestError

if TYPE_CHECKING:
    from tailrace.api.session import Session

Stream = Generator[bytes, None, None]  # closing it ends the request
Ask = Callable[[bytes], Stream]

_FENCE = '"""'
_HELP = f"""\
/clear   forget the conversation
/undo    forget the last question and its answer
/exit    leave; so does Ctrl-D
{_FENCE}      begin and end a message of several lines
Ctrl-C stops an answer."""
_CONNECT_SECONDS = 10.0
_SILENCE_SECONDS = 600.0


class Conversation:
    """Reads questions and commands, shows each answer, and keeps the turns that are sent with the next question."""

    def __init__(self, ask: Ask, opening: list[Json], fields: Json) -> None:
        self._ask = ask
        self._opening = opening
        self._fields = fields | {"stream": True}
        self._turns: list[Json] = []
        self._is_interactive = sys.stdin.isatty()

    def run(self) -> None:
        if self._is_interactive:
            with suppress(ImportError):
                import readline  # noqa: F401  # gives `input` editing and history
            _note("/help lists the commands.")
        with suppress(EOFError):
            while (message := self._read()).strip() not in ("/exit", "/quit"):
                self._take(message)

    def _read(self) -> str:
        lines = [self._input(">>> ")]
        if not lines[0].startswith(_FENCE):
            return lines[0]
        lines[0] = lines[0].removeprefix(_FENCE)
        while not lines[-1].rstrip().endswith(_FENCE):
            try:
                lines.append(self._input("... "))
            except EOFError:
                break
        return "\n".join(lines).rstrip().removesuffix(_FENCE).strip("\n")

    def _input(self, prompt: str) -> str:
        try:
            return input(prompt if self._is_interactive and sys.stdout.isatty() else "").lstrip("\ufeff").rstrip("\r")
        except (EOFError, KeyboardInterrupt):
            if self._is_interactive:
                _note("")
            raise

    def _take(self, message: str) -> None:
        match message.strip():
            case "":
                pass
            case "/clear":
                self._turns.clear()
            case "/undo":
                del self._turns[-2:]
            case command if command.startswith("/") and command[1:].isalpha():
                _note(_HELP)
            case _:
                self._answer({"role": "user", "content": message})

    def _answer(self, question: Json) -> None:
        answer = Answer()
        try:
            self._show_within_context(question, answer)
        except (KeyboardInterrupt, RequestError) as error:
            if not self._is_interactive:
                raise
            _note(f"[{str(error) or 'stopped'}]")
        if answer.texts:
            self._turns += [question, {"role": "assistant", "content": "".join(answer.texts)}]

    def _show_within_context(self, question: Json, answer: Answer) -> None:
        """Old turns are forgotten only once that has made the question fit."""
        for start in range(0, len(self._turns) + 1, 2):
            messages = [*self._opening, *self._turns[start:], question]
            try:
                with closing(self._ask(as_json(self._fields | {"messages": messages}))) as chunks:
                    answer.show(chunks)
            except RequestError as error:
                if error.status != 400 or "context" not in str(error) or start == len(self._turns):
                    raise
            else:
                break
        if start:
            del self._turns[:start]
            _note(f"[the context is full: the oldest {start} messages are forgotten]")


def over_zeromq(session: "Session", body: bytes) -> Stream:
    ticket = session.submit(CHAT, body)
    try:
        yield from ticket
    finally:
        ticket.abort()


class HttpServer:
    """A client of any OpenAI-compatible server."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self._url = urlsplit(url)
        self._base = self._url.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )

    def model_name(self) -> str:
        try:
            return str(msgspec.json.decode(b"".join(self._request("GET", "/v1/models", None)))["data"][0]["id"])
        except (msgspec.DecodeError, LookupError, TypeError):
            raise ValueError(f"{self._url.geturl()} does not list its models as an OpenAI server would") from None

    def ask(self, body: bytes) -> Stream:
        return self._request("POST", CHAT, body)

    def _request(self, method: str, path: str, body: bytes | None) -> Stream:
        kind = http.client.HTTPSConnection if self._url.scheme == "https" else http.client.HTTPConnection
        try:
            with closing(kind(self._url.netloc, timeout=_CONNECT_SECONDS)) as link:
                link.request(method, self._base + path, body, self._headers)
                link.sock.settimeout(_SILENCE_SECONDS)
                with link.getresponse() as response:
                    if response.status != 200:
                        raise RequestError(_error_message(response), response.status)
                    yield from response
        except (OSError, http.client.HTTPException) as error:
            raise EngineError(f"no answer from {self._url.geturl()}: {error}") from None


def _error_message(response: http.client.HTTPResponse) -> str:
    try:
        return str(msgspec.json.decode(response.read())["error"]["message"])
    except (msgspec.DecodeError, LookupError, TypeError):
        return f"the server answered {response.status} {response.reason}"


def _note(text: str) -> None:
    print(text, file=sys.stderr)
