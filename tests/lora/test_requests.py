"""How requests name adapters, and how the scheduler keeps them, with every core in memory."""

import pytest

from tailrace.ipc import client, commands
from tests.engine.scheduler.test_scheduling import body, records, toy
from tests.rig import Rig

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
LMI = {"inputs": "Hi", "parameters": {"max_new_tokens": 2}}
WAYS = [
    ("/v1/chat/completions", CHAT | {"model": "fern"}, {}),
    ("/v1/completions", {"prompt": "Hi", "model": "fern"}, {}),
    ("/v1/responses", {"input": "Hi", "model": "fern"}, {}),
    ("/v1/messages", CHAT | {"model": "fern"}, {}),
    ("generate", {"prompt": "Hi", "adapter": "fern"}, {}),
    ("/invocations", CHAT | {"adapters": "fern"}, {}),
    ("/invocations", LMI | {"adapters": ["fern"]}, {}),
    ("/invocations", LMI, {"adapter": "fern"}),
    ("/invocations", LMI, {"model": "fern"}),
    ("/invocations", LMI, {"x-amzn-sagemaker-adapter-identifier": "fern"}),
    ("/invocations", LMI, {"x-amzn-sagemaker-custom-attributes": "a=b; adapter=fern"}),
    ("/generate", {"inputs": "Hi", "parameters": {"max_new_tokens": 2, "adapter_id": "fern"}}, {}),
]


def with_adapters(*names, **settings):
    rig = toy(enable_lora=True, **settings)
    for name in names:
        assert rig.operate(commands.LoadAdapter(name, f"/{name}")).error is None
    return rig


def adapters_used(rig):
    return [new.adapter_id for plan in rig.rank.plans for new in plan.started]


@pytest.mark.parametrize(("route", "fields", "headers"), WAYS)
def test_each_way_picks_the_adapter_and_never_the_base_model(route, fields, headers):
    rig, fields = with_adapters("moss", "fern"), fields | {"max_output_tokens": 2} if "input" in fields else fields
    assert rig.ask(route, fields, headers).error is None and adapters_used(rig) == [2]
    rig.operate(commands.UnloadAdapter("fern"))
    error = rig.ask(route, fields, headers).error
    assert 400 <= error.status < 500 and "'fern'" in error.message and adapters_used(rig) == [2]
    assert 400 <= Rig().ask(route, fields, headers).error.status < 500


@pytest.mark.parametrize(("route", "field", "status"), [("/invocations", "adapters", 424), ("/", "adapter_id", 422)])
def test_without_the_flag_an_adapter_is_bad_input_in_the_protocols_own_status(route, field, status):
    error = Rig().ask(route, {"inputs": "Hi", "parameters": {field: "fern"}}).error
    assert error.status == status and "--enable-lora" in error.message


@pytest.mark.parametrize("fields", [{"model": "fern", "adapters": "moss"}, {"adapters": ["fern", ""]}, {"lora": [1]}])
def test_a_request_that_is_unclear_about_its_adapter_is_refused(fields):
    assert with_adapters("moss", "fern").ask("/v1/chat/completions", CHAT | fields).status == 400


def test_a_stream_keeps_its_adapter_through_an_unload_and_the_death_of_its_worker():
    fields = body(max_tokens=60, ignore_eos=True, adapter="fern")
    expected, rig = records(with_adapters("fern").ask("generate", fields)), with_adapters("fern")
    answer = rig.submit("generate", fields)
    rig.run_until(lambda: len(answer.chunks) > 5)
    rig.operate(commands.UnloadAdapter("fern"))
    rig.kill_worker(*rig.workers)
    rig.add_worker()
    rig.replace_ranks()
    rig.settle()
    assert records(answer)[1:] == expected[1:] and adapters_used(rig) == [1]
    assert len(rig.ask("/v1/models", {}).json()["data"]) == 1


def test_the_prefix_cache_tells_adapters_and_their_versions_apart():
    rig = with_adapters("fern")

    def cached(name):
        return records(rig.ask("generate", body(adapter=name)))[-1]["cached_tokens"]

    assert [cached(None), cached("fern"), cached("fern"), cached(None)] == [0, 0, 32, 32]
    rig.operate(commands.LoadAdapter("fern", "/fern", replaces=True))
    assert cached("fern") == 0


def test_an_adapter_with_no_slot_gets_its_turn_while_another_stays_busy():
    rig = with_adapters("fern", "moss", max_loras=1)
    rig.submit("generate", body(max_tokens=20, ignore_eos=True, adapter="fern"))
    rig.run_until(lambda: adapters_used(rig))
    waiting = rig.submit("generate", body(max_tokens=2, adapter="moss"))
    for _ in range(100):
        rig.submit("generate", body(max_tokens=20, ignore_eos=True, adapter="fern"))
        rig.run(30)
    assert waiting.ends and adapters_used(rig)[:2] == [1, 2]


def test_only_the_operator_loads_adapters():
    rig = with_adapters()
    for key in (b"", b"guess"):
        assert rig.command(client.ByOperator(0, key, commands.LoadAdapter("fern", "/fern"))).error_status == 403
    assert rig.operate(commands.ListAdapters()).folders == {}
