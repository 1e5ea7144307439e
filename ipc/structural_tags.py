"""The text of a `Grammar` of the kind "structural_tag": a tree of formats, under XGrammar's names.

Clients and gateways send these, and the workers write forced tool calls in them. A field that is typed as its default
alone is accepted because clients spell defaults out; any other value is refused by name.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct


class _Format(Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class ConstString(_Format, tag="const_string"):
    value: str


class Token(_Format, tag="token"):
    token: int | str


class JsonSchema(_Format, tag="json_schema"):
    json_schema: dict[str, Any] | bool
    style: Literal["json"] = "json"
    any_order: Literal[False] = False
    max_whitespace_cnt: None = None
    excludes: tuple[()] = ()


class AnyText(_Format, tag="any_text"):
    """It runs up to the first place where the string that follows it stands."""

    excludes: list[str] = []
    patterns: list[str] = []  # our addition: regular expressions, each of which the whole text matches
    max_chars: int | None = None
    max_tokens: None = None


class Regex(_Format, tag="regex"):
    pattern: str


class NestedGrammar(_Format, tag="grammar"):
    grammar: str
    syntax: Literal["ebnf", "lark"] = "ebnf"  # the text itself shows which


class Sequence(_Format, tag="sequence"):
    elements: list["Format"]


class Or(_Format, tag="or"):
    elements: list["Format"]


class Optional(_Format, tag="optional"):
    content: "Format"


class Plus(_Format, tag="plus"):
    content: "Format"


class Star(_Format, tag="star"):
    content: "Format"


class Repeat(_Format, tag="repeat"):
    content: "Format"
    min: int
    max: int  # -1 is no limit


class Tag(_Format, tag="tag"):
    begin: str
    content: "Format"
    end: str | list[str]


class TriggeredTags(_Format, tag="triggered_tags"):
    """Free text, in which a trigger starts one of the tags."""

    triggers: list[str]
    tags: list[Tag]
    at_least_one: bool = False  # and no text comes before the first
    stop_after_first: bool = False
    excludes: list[str] = []


class TagsWithSeparator(_Format, tag="tags_with_separator"):
    tags: list[Tag]
    separator: str
    at_least_one: bool = False
    stop_after_first: bool = False


class Ref(_Format, tag="ref"):
    """Our addition, for recursive schemas: it stands for one of `StructuralTag.definitions`."""

    index: Annotated[int, Meta(ge=0)]


Format = Annotated[
    ConstString | Token | JsonSchema | AnyText | Regex | NestedGrammar | Sequence | Or | Optional | Plus | Star | Repeat
    | Tag | TriggeredTags | TagsWithSeparator | Ref,
    Meta(title="format"),
]  # fmt: skip


class Structure(_Format):
    begin: str
    end: str
    schema: dict[str, Any] | None = None


class StructuralTag(_Format, tag="structural_tag"):
    """It has a `format`, or in the older layout `structures` and their `triggers`."""

    format: Format | None = None
    definitions: list[Format] = []
    structures: list[Structure] = []
    triggers: list[str] = []
