"""Traces for the tests of the Python API and the commands. A request's seed picks the line."""

import json
from functools import cache

from tailrace.workers.text.tokenizer import Tokenizer
from tests.servers import model_folder

SENTENCE = " Owls 🦉 hunt at dusk, and sleep by day."
THOUGHT = '<think>Look it up.</think>Sure.<tool_call>{"name": "find", "arguments": {"what": "owls"}}</tool_call>'
TOOLS = [{"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}]
ONE_BY_ONE, BY_THREES, AT_ONCE, THINKS, ENDLESS = range(5)
SPLITS = (ONE_BY_ONE, BY_THREES, AT_ONCE)


@cache
def tokenizer():
    return Tokenizer(model_folder())


def cut(text, size):
    ids = [*tokenizer().encode(text), tokenizer().eos_token_id]
    return [ids[start : start + size] for start in range(0, len(ids), size)]


def trace():
    return [cut(SENTENCE, 1), cut(SENTENCE, 3), cut(SENTENCE, 99), cut(THOUGHT, 2), cut(" on" * 8000, 1)]


def write_trace(path, lines=None):
    path.write_text("".join(json.dumps({"steps": steps}) + "\n" for steps in lines or trace()))
    return path
