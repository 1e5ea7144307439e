"""Traces, and ways to ask, that the adapters' tests share."""

import json
import runpy
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import ModuleType

from hypothesis import settings
from hypothesis import strategies as st

from tailrace.engine.replay.player import Player
from tests.rig import Rig

ROOT = Path(__file__).parents[3]
SENTENCE = " Owls 🦉 hunt at dusk, and sleep by day."
INVOCATIONS, CHAT, COMPLETIONS = "/invocations", "/v1/chat/completions", "/v1/completions"
MESSAGES = [{"role": "user", "content": "Hi"}]

quickly = settings(max_examples=20, derandomize=True, deadline=None, database=None)
cuts = st.sets(st.integers(1, 40), max_size=12)
texts = st.lists(
    st.sampled_from([" owl", "s", "🦉", "日本", "\n\n", '"', " du", "sk", " 42", "<|im_start|>"]), max_size=10
).map("".join)


class Watched(Rig):
    """Its model says nothing, and `seen` has each sequence that the rank was given."""

    def __init__(self, **settings):
        self.seen = seen = []

        class Watching(Player):
            def run(self, plan):
                seen.extend(plan.started)
                return super().run(plan)

        super().__init__(rank=lambda: Watching([[]], self.model.eos_token_ids[0]), **settings)

    def started(self, route, body):
        """The first sequence of a request that succeeds."""
        num_before = len(self.seen)
        assert (error := self.ask(route, body).error) is None, error
        return self.seen[num_before]


@cache
def tokenizer():
    return Rig().tokenizer


def steps_of(text, at=None):
    """The text and EOS, cut at these places; by default one token a step."""
    ids = [*tokenizer().encode(text), tokenizer().eos_token_id]
    places = range(1, len(ids)) if at is None else sorted(place for place in at if place < len(ids))
    return [ids[start:end] for start, end in pairwise((0, *places, len(ids)))]


def trace_of(text=SENTENCE):
    """Seed 0 plays one token a step, seed 1 three, and seed 2 all at once."""
    return [steps_of(text), steps_of(text, range(3, 999, 3)), steps_of(text, ())]


def invoke(rig, stream=False, **parameters):
    parameters = {"seed": 0, "max_new_tokens": 99} | parameters
    return rig.ask(INVOCATIONS, {"inputs": "Hi", "parameters": parameters, "stream": stream})


def lines(answer):
    return [json.loads(line.removeprefix(b"data: ")) for line in answer.data.split(b"\n") if line]


def module_of(source):
    module = ModuleType("mine")
    exec(source, vars(module))
    return module


def example(name):
    module = ModuleType(name)
    vars(module).update(runpy.run_path(str(ROOT / "examples" / f"{name}.py")))
    return module
