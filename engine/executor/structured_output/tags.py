"""Structural tags, in both of the layouts that clients send."""

from typing import Any, Literal

import msgspec
from llguidance import StructTag
from msgspec import Struct

from tailrace.engine.executor.structured_output.vocabulary import Vocabulary


class _Content(Struct, forbid_unknown_fields=True):
    type: Literal["json_schema"]
    json_schema: dict[str, Any]


class _Tag(Struct, forbid_unknown_fields=True):
    begin: str
    end: str
    schema: dict[str, Any] | None = None
    content: _Content | None = None
    type: Literal["tag"] = "tag"


class _TriggeredTags(Struct, forbid_unknown_fields=True):
    type: Literal["triggered_tags"]
    triggers: list[str]
    tags: list[_Tag]
    at_least_one: bool = False
    stop_after_first: bool = False


class _StructuralTag(Struct, forbid_unknown_fields=True):
    """Free text, in which a trigger starts one of the tags. They stand at the top, or under `format`."""

    type: Literal["structural_tag"] = "structural_tag"
    structures: list[_Tag] = []
    triggers: list[str] = []
    format: _TriggeredTags | None = None


def tags_as_lark(text: str, vocabulary: Vocabulary, json_layout: Any) -> str:
    spec = msgspec.json.decode(text, type=_StructuralTag)
    tags, triggers = (spec.format.tags, spec.format.triggers) if spec.format else (spec.structures, spec.triggers)
    if spec.format and (spec.format.at_least_one or spec.format.stop_after_first):
        raise ValueError("at_least_one and stop_after_first are not supported")
    if not tags:
        raise ValueError("it has no tags")
    translated = []
    for tag in tags:
        trigger = next((trigger for trigger in triggers if trigger and tag.begin.startswith(trigger)), None)
        if trigger is None:
            raise ValueError(f"no trigger starts {tag.begin!r}")
        schema = {"x-guidance": json_layout} | (tag.content.json_schema if tag.content else tag.schema or {})
        translated.append(StructTag(trigger=trigger, begin=tag.begin, grammar=schema, end=tag.end))
    bracketed = [vocabulary.tokens_of(each.encode()) for each in triggers if each[:1] + each[-1:] == "<>"]
    are_special = all(len(ids) == 1 and vocabulary.tokenizer.is_special_token(ids[0]) for ids in bracketed)
    return StructTag.to_grammar(translated, assume_special=are_special)
