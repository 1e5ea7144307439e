"""A model's compiled grammars, and the token tables that they share. Any thread may call it."""

import threading
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from tailrace.ipc.generation import Grammar
from tailrace.ipc.model import ModelInfo

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from tailrace.engine.executor.structured_output.vocabulary import Vocabulary

_NUM_CACHED, _LONGEST_CACHED = 64, 2**15  # clients send the same few schemas again and again


class GrammarCache:
    """Compiles grammars, and keeps the most recent ones."""

    def __init__(self, model: ModelInfo, trust_remote_code: bool) -> None:
        self._model, self._trust_remote_code = model, trust_remote_code
        self._loading = threading.Lock()
        self._vocabulary: Vocabulary | None = None
        self._cached = lru_cache(_NUM_CACHED)(self._compile)

    def prepare(self) -> None:
        """Build the token tables while no stream runs: llguidance holds the GIL for as long as that takes.

        A tokenizer that needs transformers would slow every start by seconds, so it waits for the first grammar.
        """
        if Path(self._model.tokenizer_folder, "tokenizer.json").is_file():
            with suppress(ValueError):  # each request with a grammar is told of it
                self.vocabulary()

    def compile(self, grammar: Grammar) -> "LLMatcher":
        """The matcher may be shared: advance only a copy."""
        return self._cached(grammar) if len(grammar.text) <= _LONGEST_CACHED else self._compile(grammar)

    def vocabulary(self) -> "Vocabulary":
        from tailrace.engine.executor.structured_output.vocabulary import Vocabulary

        with self._loading:
            self._vocabulary = self._vocabulary or Vocabulary(self._model, self._trust_remote_code)
            return self._vocabulary

    def _compile(self, grammar: Grammar) -> "LLMatcher":
        from tailrace.engine.executor.structured_output.matcher import compile_grammar

        return compile_grammar(grammar, self.vocabulary())
