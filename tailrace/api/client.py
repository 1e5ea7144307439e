"""The Python API against an engine that somebody else runs."""

import os
from functools import partial
from typing import Any

from tailrace.api.calls import Calls
from tailrace.api.lora import LoRARequest
from tailrace.api.postprocessors import UnreachableError
from tailrace.api.session import Session
from tailrace.errors import EngineError
from tailrace.ipc.client import ToClient
from tailrace.ipc.control import Address
from tailrace.ipc.curve import read_key
from tailrace.ipc.sockets import Link

KeyFile = str | os.PathLike[str] | None


class Client(Calls):
    """It can name the code that the engine's operator loaded, and never adds any."""

    def __init__(self, endpoint: str, *, key: str | None = None, key_file: KeyFile = None) -> None:
        """`endpoint` is the ZeroMQ address that `tailrace serve` announces. One on TCP may need the engine's key."""
        self.endpoint = endpoint
        session = connect(endpoint, key, key_file)
        super().__init__(session, partial(session.close, "the client was shut down"))

    def _name_adapter(self, request: LoRARequest) -> str:
        if request.lora_path:
            raise ValueError("a Client cannot make an engine read files: name a loaded adapter, and give no lora_path")
        return request.lora_name

    def _register(self, thing: Any) -> str:
        raise UnreachableError("a Client cannot add code to an engine; load it there with --plugin, and pass its name")

    def _find_tokenizer(self) -> Any:
        raise RuntimeError("a Client has no tokenizer: put one in the post-processor's args")


def connect(endpoint: str, key: str | None = None, key_file: KeyFile = None) -> Session:
    if not endpoint.startswith(("ipc://", "tcp://")):
        raise ValueError(f"{endpoint} is neither ipc://PATH nor tcp://HOST:PORT; a server's /status names its endpoint")
    if key and key_file:
        raise ValueError("give key or key_file, not both")
    if endpoint.startswith("ipc://"):  # the file's permissions guard it, and no key
        address = Address(endpoint)
    else:
        address = Address(endpoint, key.strip() if key else read_key(key_file))
    _check_reachable(address)
    session = Session(address)
    try:
        session.check()
    except BaseException:
        session.close("no engine answers")
        raise
    return session


def _check_reachable(address: Address) -> None:
    """A link that is made once can say why it failed: nobody listens, or the key is missing or wrong."""
    try:
        Link[ToClient](address, ToClient, once=True).close()
    except OSError as error:
        raise EngineError(str(error)) from None
