"""The stand-in for a joined host: what it sends there, what it never does, and whom it blames."""

import asyncio

import pytest

from tailrace.ipc import nodes
from tailrace.ipc.blame import Suspects
from tailrace.ipc.codec import encode
from tailrace.ipc.control import Address, Addresses, Register, Start
from tailrace.ipc.model import ModelInfo
from tailrace.ipc.settings import Settings
from tailrace.launcher.multinode.file_sync import FileSync
from tailrace.launcher.multinode.remote import RemoteHost

FILES = {
    "model/config.json": "{}",
    "model/tokenizer.json": "x" * 1_000_000,
    "model/additional_chat_templates/tool_use.jinja": "",
    "model/credentials.json": "",
    "model/tokenization_own.py": "",
    "code/shop/__init__.py": "",
    "code/shop/post.py": "import json, tailrace\nfrom . import prices\ndef late():\n    import helper",
    "code/shop/prices.py": "from .tables.euro import RATE",
    "code/shop/tables/euro.py": "from ..post import late",
    "code/shop/secrets.py": "",
    "code/helper.py": "not Python (",
    "code/app.py": "",
}
OF_MODEL = {"model/config.json", "model/tokenizer.json", "model/additional_chat_templates/tool_use.jinja"}
OF_SHOP = {f"modules/shop/{name}.py" for name in ("__init__", "post", "prices", "tables/euro")} | {"modules/helper.py"}


@pytest.fixture
def folder(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def send(folder, *orders, **settings):
    async def spawn():
        host = RemoteHost("host", FileSync())
        host.arrive("there", sent.append)
        for _ in range(2):
            child = host.spawn("worker", 1)
            for order in [start, *orders]:
                child.send(order)

    sent, where = [], str(folder / "model")
    model = ModelInfo(folder=where, tokenizer_folder=where, vocab_size=9, max_model_len=9, eos_token_ids=[])
    both = [Address("ipc://private"), Address("tcp://127.0.0.1:1", "the-curve-key")]
    addresses = Addresses(clients=both, pool=both, logs=both, plans=both)
    settings = Settings(model="m", **settings)
    start = Start(role="worker", index=1, name="w", settings=settings, model=model, addresses=addresses, folder="")
    asyncio.run(spawn())
    return sent


def files(messages):
    found = {}
    for piece in messages:
        if isinstance(piece, nodes.FilePiece):
            found[piece.path] = found.get(piece.path, b"") + piece.data
    return found


def test_the_tokenizer_is_sent_once_and_no_secret_ever(folder):
    sent = send(folder, api_key=["the-api-key"])
    assert files(sent) == {name: FILES[name].encode() for name in OF_MODEL}
    assert b"the-api-key" not in encode(sent) and b"the-curve-key" not in encode(sent)


def test_a_stuck_remote_worker_is_blamed_by_the_last_pulse_but_one_that_is_cut_off_is_not():
    async def play():
        host, dead = RemoteHost("host"), []
        host.arrive("there", lambda order: None)
        stuck, cut_off = children = [host.spawn("worker", index) for index in (1, 2)]
        for child in children:
            child.watch(lambda *_: None, dead.append)
        host.hear(nodes.Pulse(suspects={stuck.name: Suspects(7), cut_off.name: Suspects(8)}))
        stuck.kill()
        host.lose()
        host.hear(nodes.Exited(cut_off.name, 1, Suspects(8)))
        assert dead == [cut_off]
        return [child.take_suspects("") for child in children]

    assert asyncio.run(play()) == [Suspects(7), None]


def test_a_models_code_is_sent_only_when_it_is_trusted(folder):
    assert files(send(folder, trust_remote_code=True)).keys() == OF_MODEL | {"model/tokenization_own.py"}


def test_a_registered_module_brings_what_it_imports_from_the_users_folders(folder):
    order = Register("name", "shop.post:late", [str(folder / "code")])
    assert files(send(folder, order)).keys() == OF_MODEL | OF_SHOP


def test_so_does_a_plugin_that_is_named_as_a_module(folder, monkeypatch):
    monkeypatch.chdir(folder / "code")
    assert files(send(folder, plugin=["shop.post"])).keys() == OF_MODEL | OF_SHOP
