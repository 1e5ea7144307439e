"""Preparing takes turns, can be cancelled, and holds up neither a stream nor a shorter request."""

import os
import threading
from collections import defaultdict
from functools import partial

import pytest

from tailrace.workers import preparing, worker
from tailrace.workers.preparing import Place, pause, require
from tailrace.workers.text import encoder
from tests.rig import Rig
from tests.workers.protocols.cases import CHAT, COMPLETIONS, MESSAGES, trace_of

LONG, SHORT = " " * 200_000, " " * 9000


class Stalls:
    """A request's `stall` field says what its handler does first, which lasts until the test lets it go."""

    def __init__(self, monkeypatch):
        self.let_go, self.begun, self.ended, self.blamed = threading.Event(), [], [], defaultdict(set)
        self.rig = Rig(trace_of()[:1])
        [self.note] = self.rig._notes.values()
        monkeypatch.setattr(
            worker, "find_handler", lambda route, find=worker.find_handler: partial(self._run, find(route))
        )

    def submit(self, stall, padding=""):
        return self.rig.submit(CHAT, {"messages": MESSAGES, "stall": stall, "padding": padding, "stream": True})

    def is_served(self, padding=""):
        answer = self.submit(None, padding)
        self.rig.run_until(lambda: answer.ends)
        return answer.error is None

    def _run(self, handler, call, context):
        if stall := call.body["stall"]:
            require(Place[stall])
            self.begun.append(call.key)
            try:
                while not self.let_go.wait(0.001):
                    self.blamed[call.key].add(self.note[Place[stall]])
                    if stall == "SLICED":
                        pause()
            finally:
                self.ended.append(call.key)
        return handler(call, context)


@pytest.fixture
def stalls(monkeypatch):
    yield (stalls := Stalls(monkeypatch))
    stalls.let_go.set()
    stalls.rig.settle()


@pytest.mark.parametrize(("stall", "padding"), [("SLICED", LONG), ("UNSLICED", LONG), ("UNSLICED", "")], ids=len)
def test_shorter_requests_are_served_while_many_long_ones_are_prepared(stalls, stall, padding):
    answers = [stalls.submit(stall, padding) for _ in range(10)]
    stalls.rig.run_until(lambda: stalls.begun)
    assert stalls.is_served() and stalls.is_served(SHORT) and not stalls.ended
    assert len(stalls.begun) <= 4
    stalls.let_go.set()
    stalls.rig.settle()
    assert [answer.error for answer in answers] == [None] * 10 and not any(stalls.note)


def test_long_requests_take_turns_and_each_is_blamed_for_its_own(stalls):
    for _ in range(3):
        stalls.submit("SLICED", LONG)
    stalls.rig.run_until(lambda: len(stalls.blamed) == 3)
    assert stalls.is_served(LONG)
    assert sorted(map(tuple, stalls.blamed.values())) == [(1,), (2,), (3,)]


def test_a_request_that_is_aborted_stops_being_prepared_or_never_begins(stalls):
    for _ in range(6):
        stalls.submit("SLICED", LONG)
    stalls.rig.run_until(lambda: len(stalls.begun) == 4)
    for request_id in reversed(range(6)):
        stalls.rig.abort(request_id)
    stalls.rig.run_until(lambda: len(stalls.ended) == 4)
    assert stalls.is_served(LONG) and len(stalls.begun) == 4
    assert stalls.rig.status().totals.finished == {"stop": 1}


def test_past_the_deadline_a_request_that_pauses_is_refused_and_one_that_hangs_is_blamed(stalls, monkeypatch):
    monkeypatch.setattr(preparing, "DEADLINE_SECONDS", 0.0)
    answer = stalls.submit("SLICED")
    stalls.rig.run_until(lambda: answer.ends)
    assert "still being prepared" in answer.error.message

    exits, [hung] = [], stalls.rig.workers.values()
    monkeypatch.setattr(os, "_exit", lambda status: exits.append(stalls.note[0]))
    stalls.submit("UNSLICED")
    stalls.rig.run_until(lambda: len(stalls.begun) == 2)
    hung.preparer.exit_if_stuck()
    assert exits == [2]


@pytest.mark.parametrize("route", [COMPLETIONS, "generate"])
@pytest.mark.parametrize(
    ("prompt", "place"),
    [("word ", Place.LOOP), ("word " * 20_000, Place.SLICED), ("a" * 100_000, Place.UNSLICED)],
    ids=type,
)
def test_text_is_tokenized_in_the_first_place_that_it_does_not_hold_up(route, prompt, place, monkeypatch):
    rig, places, encode_slice = Rig(), set(), encoder.encode_slice
    [note] = rig._notes.values()

    def watched(*arguments):
        token_ids = encode_slice(*arguments)
        places.add(note.tolist().index(1))
        return token_ids

    monkeypatch.setattr(encoder, "encode_slice", watched)
    assert rig.ask(route, {"prompt": prompt, "truncate_prompt_tokens": 5}).error is None
    assert places == {place}


def test_a_template_that_never_ends_can_be_aborted():
    loops = "{% for _ in range(99999) %}" * 2 + "{% set x = messages[0].role %}" + "{% endfor %}" * 2
    rig = Rig(chat_template="{% if endless %}" + loops + "{% endif %}{{ messages[0].content }}")
    [note] = rig._notes.values()
    rig.submit(CHAT, {"messages": MESSAGES, "chat_template_kwargs": {"endless": LONG}})
    rig.run_until(lambda: note[Place.SLICED])
    assert rig.ask(CHAT, {"messages": MESSAGES, "padding": SHORT}).error is None
    rig.abort(0)
    [preparer] = (each.preparer for each in rig.workers.values())
    rig.run_until(lambda: not preparer._turns[Place.SLICED]._queue)
