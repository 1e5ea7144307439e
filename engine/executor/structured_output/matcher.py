"""From a request's grammar to a matcher. Whatever is wrong with it is a ValueError that names the fault."""

import json
import logging
import re
from typing import Any

import msgspec
from llguidance import GrammarFormat, LLMatcher, LLParserLimits, regex_to_lark

from tailrace.engine.executor.structured_output.tags import tags_as_lark
from tailrace.engine.executor.structured_output.trial_compile import try_out
from tailrace.engine.executor.structured_output.vocabulary import Vocabulary
from tailrace.ipc.generation import Grammar

log = logging.getLogger(__name__)

MAX_GRAMMAR_BYTES = 256 * 2**10
_MAX_MESSAGE = 400
_NAMES = {"json_schema": "JSON schema", "choice": "list of choices", "structural_tag": "structural tag"}
_QUOTATION = re.compile(" /.*", re.DOTALL)  # a note's patterns are text of the request's, which the log never has
# The layout of `json.dumps`. Where whitespace is free, a small model may write it until its tokens run out.
_JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def compile_grammar(grammar: Grammar, vocabulary: Vocabulary) -> LLMatcher:
    name = _NAMES.get(grammar.kind, grammar.kind)
    if (size := len(grammar.text.encode())) > MAX_GRAMMAR_BYTES:
        raise ValueError(f"the {name} has {size:,} bytes; the limit is {MAX_GRAMMAR_BYTES:,}")
    try:
        source, unenforced = try_out(*_translate(grammar, vocabulary), grammar.strict_schemas)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the {name} cannot be used: {shorten(str(error))}") from None
    matcher = LLMatcher(vocabulary.tokenizer, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()  # finds a grammar that nothing matches, and is the slowest mask of all
    if matcher.is_error():
        raise ValueError(f"the {name} cannot be used: {shorten(matcher.get_error())}")
    if unenforced:
        keywords = dict.fromkeys(_QUOTATION.sub("", note) for note in unenforced)
        log.warning("a JSON schema is enforced except for %.1000a", "; ".join(keywords))
    return matcher


def shorten(message: str) -> str:
    """llguidance quotes whole lines of a grammar, and a line may be all of it."""
    if message.startswith("NoExtension"):
        return "no text can complete it"
    lines = message.removesuffix("<non-verbose/>").strip().splitlines()
    return "\n".join(line if len(line) <= _MAX_MESSAGE else f"{line[:_MAX_MESSAGE]}..." for line in lines[:8])


def _translate(grammar: Grammar, vocabulary: Vocabulary) -> tuple[GrammarFormat, str]:
    match grammar.kind:
        case "json_schema":
            return "llguidance", LLMatcher.grammar_from_json_schema(grammar.text, defaults=_JSON_LAYOUT)
        case "regex":
            return "lark", f"start: /{regex_to_lark(grammar.text, 'd')}/"  # \d is 0 to 9, not every script's digits
        case "choice":
            if not (choices := msgspec.json.decode(grammar.text, type=list[str])):
                raise ValueError("it is empty")
            spelled = (json.dumps(choice, ensure_ascii=False) for choice in choices)
            return "lark", f"start: CHOICE\nCHOICE: {' | '.join(spelled)}"
        case "structural_tag":
            return "lark", tags_as_lark(grammar.text, vocabulary, _JSON_LAYOUT)
        case "grammar":
            return "grammar", grammar.text
