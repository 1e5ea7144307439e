"""Loading and unloading LoRA adapters while serving: vLLM's two routes, and LMI's management API."""

import os

from msgspec import Struct

from tailrace.gateways.http.operator import Answer, OperatorCall, OperatorError, OperatorRoute, json_answer
from tailrace.ipc.commands import AdaptersResult, ListAdapters, LoadAdapter, UnloadAdapter
from tailrace.ipc.lora import not_loaded


class _Unload(Struct):
    lora_name: str


class _Load(_Unload):
    lora_path: str
    load_inplace: bool = False


class _Update(Struct):
    name: str
    src: str | None = None


class _Register(Struct):
    """`pin` and `preload` are hints, which change no answer."""

    name: str
    src: str


async def _load(call: OperatorCall) -> Answer:
    asked = call.read(_Load)
    await call.run(LoadAdapter(asked.lora_name, _folder(asked.lora_path), asked.load_inplace))
    return _text(f"Success: LoRA adapter '{asked.lora_name}' added successfully.")


async def _unload(call: OperatorCall) -> Answer:
    name = call.read(_Unload).lora_name
    await call.run(UnloadAdapter(name))
    return _text(f"Success: LoRA adapter '{name}' removed successfully.")


async def _list(call: OperatorCall) -> Answer:
    return json_answer({"adapters": [{"name": name, "src": folder} for name, folder in (await _folders(call)).items()]})


async def _describe(call: OperatorCall) -> Answer:
    name = call.arguments["name"]
    return json_answer({"name": name, "src": await _folder_of(name, call)})


async def _register(call: OperatorCall) -> Answer:
    asked = call.read(_Register)
    await call.run(LoadAdapter(asked.name, _folder(asked.src)))
    return json_answer({"status": f"Adapter {asked.name} registered"})


async def _update(call: OperatorCall) -> Answer:
    asked = call.read(_Update)
    folder = await _folder_of(asked.name, call)
    await call.run(LoadAdapter(asked.name, _folder(asked.src or folder), replaces=True))
    return json_answer({"status": f"Adapter {asked.name} updated"})


async def _unregister(call: OperatorCall) -> Answer:
    await call.run(UnloadAdapter(name := call.arguments["name"]))
    return json_answer({"status": f"Adapter {name} unregistered"})


async def _folders(call: OperatorCall) -> dict[str, str]:
    result = await call.run(ListAdapters())
    assert isinstance(result, AdaptersResult)
    return result.folders


async def _folder_of(name: str, call: OperatorCall) -> str:
    if (folder := (await _folders(call)).get(name)) is None:
        raise OperatorError(404, not_loaded(name))
    return folder


def _folder(path: str) -> str:
    """Never a name on the hub: a request makes the server fetch nothing."""
    if not path:
        raise ValueError("the adapter's path is empty")
    return os.path.abspath(os.path.expanduser(path))


def _text(text: str) -> Answer:
    return Answer(text.encode(), "text/plain; charset=utf-8")


_TO_READ, _TO_CHANGE = ("enable_lora",), ("enable_lora", "allow_runtime_lora_updating")
_ALL = r"(/models/.+?)?/adapters"
ROUTES = [
    OperatorRoute("POST", "/v1/load_lora_adapter", _TO_CHANGE, _load),
    OperatorRoute("POST", "/v1/unload_lora_adapter", _TO_CHANGE, _unload),
    OperatorRoute("GET", _ALL, _TO_READ, _list),
    OperatorRoute("POST", _ALL, _TO_CHANGE, _register),
    OperatorRoute("GET", f"{_ALL}/(?P<name>.+)", _TO_READ, _describe),
    OperatorRoute("POST", f"{_ALL}/(?P<name>.+)/update", _TO_CHANGE, _update),
    OperatorRoute("DELETE", f"{_ALL}/(?P<name>.+)", _TO_CHANGE, _unregister),
]
