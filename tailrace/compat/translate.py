"""From settings under any engine's names to ours. Values keep their form, which may still be text."""

import logging
from collections.abc import Iterable
from typing import Any

from tailrace.compat import lmi, trtllm, vllm
from tailrace.compat.rules import Json, Meaning, Shape, read_hint
from tailrace.ipc.settings import ABOUT

log = logging.getLogger(__name__)

RULES = vllm.RULES | lmi.RULES | trtllm.RULES
RENAMED = {alias: name for name, about in ABOUT.items() for alias in (*about.aliases, *about.switches)}
NAMES = (*RENAMED, *RULES, *vllm.KEYS)
FLAGS = (*RENAMED, *vllm.RULES, *vllm.KEYS, *lmi.FLAGS)


def shape_of(name: str) -> Shape | None:
    """None for a setting of ours, or another name for it."""
    if name in RENAMED and name in ABOUT[RENAMED[name]].switches:
        return "switch"
    return RULES[name].shape if name in RULES else None


def reads_object(name: str) -> bool:
    """A hint's value is never looked at, so it may have any form that its engine takes."""
    return shape_of(name) == "json" and RULES[name].read is not read_hint


def translate(name: str, value: Any, written: str) -> Meaning:
    """`name` is a setting of ours, or in `RENAMED` or `RULES`. A switch's value is a bool, and an object's a dict."""
    if name in RULES:
        meaning = RULES[name].read(value, written)
    elif name == "load_format" and str(value).lower() in vllm.SAME_WEIGHTS:
        meaning = Meaning({name: "auto"}, hints=[written])
    else:
        ours = RENAMED.get(name, name)
        meaning = Meaning({ours: ABOUT[ours].switches[name][value] if name in ABOUT[ours].switches else value})
    for ours, given in meaning.settings.items():
        meaning.settings[ours] = ABOUT[ours].value_aliases.get(str(given).lower(), given)
    return meaning


def settle(meanings: Iterable[Meaning]) -> Json:
    """The settings, where a later meaning wins. What has no effect is logged, all in one line."""
    whole = Meaning()
    for meaning in meanings:
        whole.settings |= meaning.settings
        whole.defaults |= meaning.defaults
        whole.hints += meaning.hints
        whole.notices += meaning.notices
    if whole.settings.get("speculative") and whole.settings.get("async_scheduling") is True:
        whole.settings["async_scheduling"] = False
        whole.notices.append("steps do not overlap (--async-scheduling), since a draft needs the last step's token")
    if whole.hints:
        whole.notices.append(f"these only tune another engine, and have no effect: {', '.join(whole.hints)}")
    if whole.notices:
        log.warning("tailrace: %s", "; ".join(whole.notices))
    return whole.defaults | whole.settings
