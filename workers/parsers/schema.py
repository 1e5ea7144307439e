"""What a tool's JSON schema says of a value. A client wrote it, so it may be malformed, cyclic or huge."""

from collections.abc import Mapping, Sequence
from functools import cached_property, reduce
from typing import Any
from urllib.parse import unquote

Json = dict[str, Any]

_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null", list: "array"}
_TYPES |= {dict: "object"}
ALL_TYPES = frozenset(_TYPES.values())
_TYPE_NAMES = {name: name for name in ALL_TYPES} | {kind.__name__: name for kind, name in _TYPES.items()}  # "int" too
_IMPLIED_TYPES = {"properties": "object", "items": "array"}
_ROOT_ONLY = ("$id", "$schema", "$defs", "definitions")
_MAX_STEPS = 256  # in listing one value's branches; a value that needs more may be anything


class Schema:
    """One node of the schema `root`, in which its references are looked up."""

    def __init__(self, node: Any, root: Json) -> None:
        self.node: Json = node if isinstance(node, dict) else {}
        self.root = root
        self._children: dict[str, Schema] = {}

    @classmethod
    def of_tool(cls, tool: Mapping[str, Any]) -> "Schema":
        parameters = tool["function"].get("parameters") or {"properties": {}}
        return cls(parameters, parameters)

    @cached_property
    def branches(self) -> list[Json]:
        """The alternatives, each with one `type` and with no reference or combination at its top."""
        branches: list[Json] = []
        pending = [self.node]
        for _ in range(_MAX_STEPS):
            if not pending:
                return branches or _by_type({})
            node = pending.pop()
            if (simpler := self._expand(node)) is None:
                branches += _by_type(node)
            else:
                pending += reversed(simpler[:_MAX_STEPS])
        return _by_type({})

    @cached_property
    def types(self) -> frozenset[str]:
        return frozenset(branch["type"] for branch in self.branches)

    @cached_property
    def keys(self) -> list[str]:
        return [key for branch in self.branches for key in as_dict(branch.get("properties"))]

    def member(self, key: str) -> "Schema":
        """Of an object."""
        if key not in self._children:
            listed = [branch["properties"][key] for branch in self.branches if key in as_dict(branch.get("properties"))]
            self._children[key] = self._any_of(listed or self._in_branches("object", "additionalProperties"))
        return self._children[key]

    @cached_property
    def item(self) -> "Schema":
        """Of an array."""
        by_position = [each for listed in self._in_branches("array", "prefixItems") for each in as_list(listed)]
        return self._any_of([*by_position, *self._in_branches("array", "items")])

    def child(self, node: Any) -> "Schema":
        return Schema(node, self.root)

    def standalone(self, node: Json) -> Json:
        """The node with all that it refers to, so that it can stand outside its root."""
        names: dict[str, str] = {}

        def relink(value: Any) -> Any:
            if isinstance(value, list):
                return [relink(each) for each in value]
            if not isinstance(value, dict):
                return value
            if value is self.root:
                value = {key: each for key, each in value.items() if key not in _ROOT_ONLY}
            relinked = {key: relink(each) for key, each in value.items()}
            if (target := self._resolve(reference := value.get("$ref"))) is not None:
                if reference not in names:
                    name = names[reference] = f"definition{len(names)}"
                    definitions[name] = relink(target)
                relinked["$ref"] = f"#/$defs/{names[reference]}"
            return relinked

        definitions: Json = {}
        relinked: Json = relink({key: each for key, each in node.items() if key not in _ROOT_ONLY})
        return relinked | {"$defs": definitions} if definitions else relinked

    def _in_branches(self, kind: str, keyword: str) -> list[Any]:
        return [branch[keyword] for branch in self.branches if branch["type"] == kind and branch.get(keyword)]

    def _any_of(self, nodes: Sequence[Any]) -> "Schema":
        return self.child(nodes[0] if len(nodes) == 1 else {"anyOf": list(nodes)})

    def _expand(self, node: Json) -> list[Json] | None:
        """Alternatives that have one reference or combination less, or None if the node has none."""
        keyword = next((each for each in ("$ref", "allOf", "anyOf", "oneOf") if each in node), None)
        if keyword is None:
            return None
        rest = {key: value for key, value in node.items() if key != keyword}
        if keyword == "$ref":
            return [_merge(as_dict(self._resolve(node[keyword])), rest)]
        parts = [as_dict(part) for part in as_list(node[keyword])[:_MAX_STEPS]]
        if keyword == "allOf":
            return [reduce(_merge, ((self._expand(p) or [p])[0] if "$ref" in p else p for p in parts), rest)]
        return [_merge(rest, part) for part in parts] or [rest]

    def _resolve(self, reference: Any) -> Any:
        """None for anything but a pointer to a place in the root."""
        if not isinstance(reference, str) or (steps := unquote(reference).split("/"))[0] != "#":
            return None
        node: Any = self.root
        for step in steps[1:]:
            children = {str(index): each for index, each in enumerate(node)} if isinstance(node, list) else node
            node = as_dict(children).get(step.replace("~1", "/").replace("~0", "~"))
        return node


def as_dict(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _merge(first: Json, second: Json) -> Json:
    merged = first | second
    if "properties" in first and "properties" in second:
        merged["properties"] = as_dict(first["properties"]) | as_dict(second["properties"])
    if "required" in first and "required" in second:
        merged["required"] = as_list(first["required"]) + as_list(second["required"])
    return merged


def _by_type(node: Json) -> list[Json]:
    rest = {key: value for key, value in node.items() if key not in ("const", "nullable")}
    null = [{"type": "null"}] if node.get("nullable") is True else []  # OpenAPI's way to say it
    if values := [node["const"]] if "const" in node else as_list(node.get("enum")):
        by_type: dict[str, list[Any]] = {}
        for value in values:
            by_type.setdefault(_TYPES.get(type(value), "string"), []).append(value)
        return [rest | {"type": kind, "enum": listed} for kind, listed in by_type.items()] + null
    named = [str(name).lower() for name in as_list(node.get("type")) or [node.get("type")]]
    kinds = [_TYPE_NAMES[name] for name in named if name in _TYPE_NAMES]
    kinds = kinds or [kind for keyword, kind in _IMPLIED_TYPES.items() if keyword in node] or sorted(ALL_TYPES)
    return [rest | {"type": kind} for kind in dict.fromkeys(kinds)] + null
