"""Which parser a name, or a chat template, stands for."""

from collections.abc import Iterable

from tailrace.plugins.parser import Parser
from tailrace.workers.parsers.think import ThinkParser
from tailrace.workers.parsers.tools import HermesParser, LlamaParser, MistralParser

# Ours, under every name that vLLM, SGLang and FastDeploy users know them by.
_BUILT_IN: dict[type[Parser], tuple[str, ...]] = {
    HermesParser: ("hermes", "qwen", "qwen25"),
    LlamaParser: ("llama3_json", "llama4_json", "llama3"),
    MistralParser: ("mistral",),
    ThinkParser: ("think", "deepseek_r1", "deepseek_v3", "qwen3", "glm45"),
}


def choose_parser(
    kind: str, name: str | None, template: str | None, plugins: Iterable[type[Parser]] = ()
) -> type[Parser] | None:
    """The parser of this `kind` that has `name`; with no name, the one that `template` calls for. "none" is none."""
    if name is None:
        return _from_template(kind, template or "")
    known: dict[str, type[Parser] | None] = {"none": None}
    known |= {alias: parser for parser, aliases in _BUILT_IN.items() if parser.kind == kind for alias in aliases}
    known |= {parser.name.replace("-", "_"): parser for parser in plugins if parser.kind == kind}
    try:
        return known[name.replace("-", "_")]
    except KeyError:
        raise ValueError(f"there is no {kind} parser named {name!r}; choose from {', '.join(sorted(known))}") from None


def _from_template(kind: str, template: str) -> type[Parser] | None:
    if kind == "reasoning":
        return ThinkParser if any(tag in template for tag in ThinkParser.markers) else None
    if "[TOOL_CALLS]" in template:
        return MistralParser
    if "<tool_call>" in template:
        # Qwen3-Coder and GLM put XML, not JSON, inside the same tag.
        return None if "<function=" in template or "<arg_key>" in template else HermesParser
    if "<|python_tag|>" in template or ("ipython" in template and '"parameters"' in template):
        return LlamaParser
    return None
