"""A structural tag may ask for a schema in a dialect's notation, as SMG's do. The ranks know only JSON."""

import logging
from typing import Any

import msgspec
from msgspec import structs

from tailrace.ipc.generation import Grammar
from tailrace.workers.parsers.dialects.table import DIALECTS
from tailrace.workers.parsers.notations.rules import Rules
from tailrace.workers.parsers.schema import Json, Schema, as_dict, as_list

log = logging.getLogger(__name__)

_NOTATIONS = {each.style: each.calls[0].notation for each in DIALECTS if each.style}


def expand_styles(grammar: Grammar) -> Grammar:
    """With each schema that has a known `style` spelt out in plainer formats. The ranks refuse other styles."""
    if grammar.kind != "structural_tag" or not any(style in grammar.text for style in _NOTATIONS):
        return grammar
    spec, rules = msgspec.json.decode(grammar.text, type=Json), Rules()
    rules.definitions += as_list(spec.get("definitions"))

    def expand(node: Any) -> Any:
        if isinstance(node, list):
            return [expand(each) for each in node]
        if not isinstance(node, dict):
            return node
        if node.get("type") != "json_schema":
            return {key: expand(each) for key, each in node.items()}
        if (notation := _NOTATIONS.get(str(node.get("style")))) is None:
            return node
        parameters = as_dict(node.get("json_schema")) or {"properties": {}}
        return notation.grammar(Schema(parameters, parameters), rules, ())

    text = msgspec.json.encode(spec | {"format": expand(spec.get("format")), "definitions": rules.definitions})
    if rules.unenforced:
        log.warning("a structural tag's schemas are enforced except for %s", ", ".join(sorted(rules.unenforced)))
    return structs.replace(grammar, text=text.decode())
