"""Every kind of message that any process decodes, whole and mangled."""

import contextlib
import importlib
import pkgutil
import random
import types
import typing

import msgspec
import pytest
from msgspec import inspect

from tailrace import ipc
from tailrace.ipc import client, control, kv_transfer, plans, replicas
from tailrace.ipc.codec import Decoder, UndecodableError, encode
from tailrace.ipc.token_ids import pack

MODULES = [importlib.import_module(f"tailrace.ipc.{module.name}") for module in pkgutil.iter_modules(ipc.__path__)]
UNIONS = {
    union: f"{module.__name__}.{name}"
    for module in MODULES
    for name, union in vars(module).items()
    if isinstance(union, types.UnionType) and any(hasattr(kind, "__struct_fields__") for kind in union.__args__)
}
BOMBS = [b"\x91" * 100_000, b"\xdd\xff\xff\xff\xff", b"\x81\xa4body" + b"\x91" * 100_000]
PLAIN = {
    inspect.IntType: 2,
    inspect.FloatType: 0.5,
    inspect.BoolType: True,
    inspect.StrType: "text",
    inspect.BytesType: b"bytes",
    inspect.MemoryViewType: memoryview(b"view"),
    inspect.NoneType: None,
    inspect.AnyType: {"any": [1]},
    inspect.CustomType: pack([1, 2**20]),
    inspect.RawType: msgspec.Raw(encode({"a": [1, {"b": 2}]})),
}


def example(kind, chance):
    """A value of this type, with every field filled in."""
    match kind:
        case inspect.StructType():
            return kind.cls(**{field.name: example(field.type, chance) for field in kind.fields})
        case inspect.Metadata():
            return example(kind.type, chance)
        case inspect.UnionType():
            return example(chance.choice(kind.types), chance)
        case inspect.ListType():
            return [example(kind.item_type, chance)]
        case inspect.VarTupleType():
            return (example(kind.item_type, chance),)
        case inspect.TupleType():
            return tuple(example(item, chance) for item in kind.item_types)
        case inspect.DictType():
            return {example(kind.key_type, chance): example(kind.value_type, chance)}
        case inspect.LiteralType():
            return chance.choice(kind.values)
        case inspect.EnumType():
            return chance.choice(list(kind.cls))
        case inspect.FloatType() | inspect.IntType():
            return max(min(PLAIN[type(kind)], kind.le or 2), kind.ge or 0)
    return PLAIN[type(kind)]


def mangled(frame, chance):
    frame = bytearray(frame)
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(frame) + 1)
        frame[at : at + chance.randrange(3)] = chance.randbytes(chance.randrange(3))
    return bytes(frame)


def test_the_unions_are_found():
    assert {
        "tailrace.ipc.nodes.ToNode",
        "tailrace.ipc.client.FromClient",
        "tailrace.ipc.kv_transfer.ToConsumer",
    } <= set(UNIONS.values())


@pytest.mark.parametrize(
    ("message", "frame"),
    [
        (kv_transfer.Fetch(7, b"digest", 2), b"\x94\xa5Fetch\x07\xc4\x06digest\x02"),
        (
            kv_transfer.Piece(7, 1, 3, "torch.bfloat16", [1, 2, 16, 4], memoryview(b"data")),
            b"\x97\xa5Piece\x07\x01\x03\xaetorch.bfloat16\x94\x01\x02\x10\x04\xc4\x04data",
        ),
        (kv_transfer.Fetched(7), b"\x92\xa7Fetched\x07"),
    ],
)
def test_messages_between_two_engines_keep_the_bytes_of_the_first_release(message, frame):
    """Later fields follow them. The first byte is the number of fields."""
    assert encode(message)[1:].startswith(frame[1:]) and Decoder(type(message)).decode(frame) == message


def test_the_first_release_passes_over_later_fields():
    class Fetch(msgspec.Struct, tag=True, array_like=True):
        transfer_id: int
        digest: bytes
        first_block: int

    assert Decoder(Fetch).decode(encode(kv_transfer.Fetch(7, b"digest", 2, "checkpoint"))) == Fetch(7, b"digest", 2)


def test_the_command_that_imports_code_is_read_from_a_launchers_pipe_alone():
    register = control.Register("name", "module:thing", [])
    assert Decoder(control.Control).decode(encode(register)) == register
    for union, message in [
        (client.FromClient, register),
        (replicas.ToScheduler, register),
        (plans.ToRank, plans.CommandForRanks(register)),
    ]:
        with pytest.raises(UndecodableError, match="Register"):
            Decoder(union).decode(encode(message))


@pytest.mark.parametrize("union", UNIONS, ids=UNIONS.get)
def test_a_message_comes_back_and_a_mangled_one_gives_a_message_or_one_kind_of_error(union):
    chance, decoder = random.Random(0), Decoder(union)
    kinds = [inspect.type_info(member) for member in typing.get_args(union)]
    frames = [encode(example(kind, chance)) for kind in kinds for _ in range(4)]
    assert [encode(decoder.decode(frame)) for frame in frames] == frames
    for frame in BOMBS + [mangled(chance.choice(frames), chance) for _ in range(3000)]:
        with contextlib.suppress(UndecodableError):
            assert isinstance(decoder.decode(frame), union)
