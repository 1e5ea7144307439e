"""Ctrl-C at every bytecode, cancelled tasks, dropped results, forks and copies."""

import asyncio
import copy
import gc
import itertools
import os
import pickle
import sys
from contextlib import suppress

import numpy
import pytest

from tailrace import BadRequestError, Client, EngineError, GuidedDecodingParams, PostprocArgs, PostprocParams
from tailrace.api.sampling import request_fields
from tests.servers import wait_for
from tests.tailrace.api.test_calls import play
from tests.tailrace.replays import AT_ONCE, BY_THREES, ENDLESS, SENTENCE

pytestmark = pytest.mark.filterwarnings("ignore:the post-processor", "ignore:This process")


def interrupt(call, at, within=""):
    """Raises Ctrl-C before the call's bytecode number `at`. Returns it with its traceback, as a notebook keeps it."""
    counter = itertools.count()

    def trace(frame, event, _):
        if frame.f_code.co_filename == __file__ or within not in frame.f_code.co_filename:
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and next(counter) == at:
            raise KeyboardInterrupt
        return trace

    gc.disable()  # Python swallows what is raised in the collector's callbacks, and Hypothesis has installed one
    sys.settrace(trace)
    try:
        # A generator has its own "exception being handled", which a raise at some bytecodes would leave set for good.
        next(call() for _ in "1")
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.settrace(None)
        gc.enable()
    return None


def received(llm, params, **options):
    """A function that gives the same result again and again, with all of its chunks there and none of them read."""
    first = llm.generate_async("Hi", params, **options)
    wait_for(lambda: first._ticket.has_ended)

    def again():
        def send(ticket):
            ticket.chunks, ticket.has_ended = list(first._ticket.chunks), True

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(llm._session, "send", send)
            return llm.generate_async("Hi", params, **options)

    return again


def count_steps(rsp, args):
    args.seen = [*getattr(args, "seen", []), rsp.outputs[0].text_diff]
    return args.seen


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"output_formatter": "shout"},
        {"_postproc_params": PostprocParams(post_processor=lambda *it: count_steps(*it), postproc_args=PostprocArgs())},
    ],
    ids=["plain", "formatter", "post-processor"],
)
def test_a_result_is_whole_after_ctrl_c_at_any_bytecode_and_at_another_while_it_recovers(llm, options):
    def summary(result):
        return result.formatted, [(o.text, o.token_ids, o.logprobs, o._postprocess_result) for o in result.outputs]

    again = received(llm, play(BY_THREES, max_tokens=4), streaming=True, **options)
    expected = summary(again().result())
    for at in itertools.count():
        result = again()
        output = result.outputs[0]
        if not interrupt(result.result, at):
            break
        interrupt(result.result, at % 300)
        assert summary(result.result(0)) == expected and result.outputs[0] is output, at
    assert at > 300


def test_a_loop_that_is_taken_up_again_gets_the_step_that_ctrl_c_kept_from_it(llm):
    again = received(llm, play(BY_THREES), streaming=True)
    for at in itertools.count():
        stream = again()
        first = next(stream).outputs[0].text_diff
        if not interrupt(stream.__next__, at + 2):  # none is left for the last two, which only return
            break
        stream = again()
        next(stream), interrupt(stream.__next__, at)
        assert first + "".join(step.outputs[0].text_diff for step in stream) == SENTENCE, at
    assert at > 100


@pytest.mark.parametrize("within", ["api/calls", "api/session", "api/request_output", "base_events"])
def test_ctrl_c_at_any_bytecode_of_a_submission_leaves_nothing_running(llm, monkeypatch, within):
    kept, sent, params, enqueue = [], [], play(ENDLESS), llm._session._enqueue
    monkeypatch.setattr(llm._session, "_enqueue", lambda ticket: (sent.append(ticket), enqueue(ticket)))

    def generate():  # it ends by itself with the second prompt's error
        with suppress(TypeError):
            llm.generate(["Hi", None], params, use_tqdm=False)

    for call in (lambda: llm.generate_async("Hi", params), generate):
        for at in itertools.count():
            if not (error := interrupt(call, at, within)) or error.__context__:  # it has got to that error
                break
            kept.append(error)
    del error  # it struck while the other was being cleaned up after, so its prompt runs for as long as it is kept
    assert llm.generate("Hi", play(AT_ONCE)).outputs[0].text == SENTENCE
    wait_for(lambda: all(ticket.has_ended for ticket in sent))
    assert {ticket.error and ticket.error.status for ticket in sent[:-1]} == {499}


def test_an_interrupted_shutdown_is_finished_by_the_next(llm):
    for at in range(0, 60, 3):
        client = Client(llm.endpoint)
        result = client.generate_async("Hi", play(ENDLESS))
        interrupt(client.shutdown, at, "tailrace/")
        client.shutdown()
        with pytest.raises(EngineError, match="shut down"):
            result.result(0)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_dropped_result_is_aborted(llm, streaming):
    ticket = llm.generate_async("Hi", play(ENDLESS), streaming=streaming)._ticket
    wait_for(lambda: ticket.has_ended)
    assert ticket.error.status == 499


def test_a_cancelled_task_aborts_its_request_and_a_timeout_does_not(llm):
    async def iterate(result):
        async for _ in result:
            pass

    async def in_timeout(result):
        async with asyncio.timeout(0.001):
            await result

    async def main():
        for wait in (iterate, lambda result: result, lambda result: result.aresult(60)):
            task = asyncio.ensure_future(wait(result := llm.generate_async("Hi", play(ENDLESS), streaming=True)))
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            assert (await result).outputs[0].finish_reason == "cancelled" and result.aborted()
        result = llm.generate_async("Hi", play(ENDLESS))
        waits = [asyncio.wait_for(each, 0.001) for each in (result, result.aresult(), anext(result))]
        errors = await asyncio.gather(*waits, result.aresult(0.001), in_timeout(result), return_exceptions=True)
        assert [type(error) for error in errors] == [TimeoutError] * 5
        return result

    assert not asyncio.run(main()).aborted()


def test_a_forked_child_reads_what_had_arrived_and_waits_for_nothing(llm):
    arrived, endless = received(llm, play(AT_ONCE))(), [llm.generate_async("Hi", play(ENDLESS)) for _ in range(4)]
    if not (pid := os.fork()):
        try:
            assert arrived.result(5).outputs[0].text == SENTENCE and endless[3].finished
            waits = [lambda: endless[0].result(5), lambda: list(endless[1]), lambda: asyncio.run(endless[2].aresult(5))]
            for wait in [*waits, lambda: llm.generate("Hi")]:
                with pytest.raises(EngineError, match="forked"):
                    wait()
            endless[0].abort(), llm.shutdown()
            with Client(llm.endpoint) as client:
                assert client.generate("Hi", play(AT_ONCE)).outputs[0].text == SENTENCE
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0
    assert llm.generate("Hi", play(AT_ONCE)).outputs[0].text == SENTENCE and not endless[0]._ticket.is_aborted


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_finished_results_and_errors_are_copied_and_pickled(llm, clone):
    post = PostprocParams(post_processor=lambda *it: count_steps(*it))
    result = llm.generate("Hi", play(BY_THREES, logprobs=1), _postproc_params=post)
    twin = clone(result)
    twin.abort()
    assert list(twin) == [twin]  # as the one result of `generate` does, for vLLM's scripts
    assert repr(twin.result()) == repr(result) and twin.finished and list(twin) == []
    assert vars(twin.outputs[0]) == vars(result.outputs[0]) and twin.sampling_params == result.sampling_params
    failed = llm.generate_async([10**9])
    wait_for(lambda: failed.finished)
    with pytest.raises(BadRequestError) as caught:
        clone(failed).result()
    assert clone(caught.value).status == 400
    with pytest.raises(TypeError, match="has not finished"):
        clone(llm.generate_async("Hi", play(ENDLESS)))


def test_numpys_values_are_taken_as_pythons_and_a_strange_one_is_named(llm):
    plain = {"max_tokens": 3, "n": 2, "temperature": 0.5, "top_p": 0.25, "ignore_eos": False, "logprobs": True}
    plain |= {"stop": ["x", "y"], "stop_token_ids": [5, 6], "end_id": 7, "bad": "z", "bad_token_ids": [8]}
    given = {name: numpy.array(value)[()] for name, value in plain.items()}
    assert llm.generate("Hi", play(numpy.int64(0), **given)).outputs[1].length == 3
    plain |= {"embedding_bias": {1: 0.5}, "guided_decoding": GuidedDecodingParams(choice=["a"])}
    given |= {"embedding_bias": {numpy.int64(1): numpy.float32(0.5)}, "stop_token_ids": list(given["stop_token_ids"])}
    given["guided_decoding"] = GuidedDecodingParams(choice=numpy.array(["a"]))
    assert repr(request_fields(play(0, **given))) == repr(request_fields(play(0, **plain)))
    for name, value in [("seed", object()), ("temperature", numpy.ones(2)), ("top_p", "1"), ("embedding_bias", 3)]:
        with pytest.raises(TypeError, match=name):
            llm.generate("Hi", play(0, **{name: value}))
