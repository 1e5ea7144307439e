"""Settings from environment variables: our own, LMI's, and a few of vLLM's."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from tailrace.cli import compat_flags
from tailrace.cli.fields import convert, is_unset, suggestion
from tailrace.ipc.settings import ABOUT

log = logging.getLogger(__name__)

# What Kubernetes injects for a Service whose name begins with ours.
_INJECTED_NAME = re.compile(r"_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?)$")
_INJECTED_PORT = re.compile(r"(tcp|udp|sctp)://")
_NOT_SETTINGS = ("TAILRACE_CPU_LEVEL",)  # read by the kernels
_VLLM_SWITCHES = ("allow_runtime_lora_updating", "server_dev_mode")
_LMI_VARIABLES = {about.lmi_variable: about.aliases[0] for about in ABOUT.values() if about.lmi_variable}


def from_variables(environment: Mapping[str, str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, text in environment.items():
        is_injected = _INJECTED_NAME.search(name) or (name.endswith("_PORT") and _INJECTED_PORT.match(text))
        setting = name.removeprefix("TAILRACE_").lower()
        if name.startswith("TAILRACE_") and not (is_unset(setting, text) or is_injected or name in _NOT_SETTINGS):
            values |= convert(setting, text, name)
    return values


def from_vllm_variables(environment: Mapping[str, str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    if "VLLM_API_KEY" in environment:  # as in vLLM it is one key, commas and all
        values["api_key"] = [environment["VLLM_API_KEY"].strip()]
    for name in _VLLM_SWITCHES:
        if text := environment.get(variable := f"VLLM_{name.upper()}", "").strip():
            values |= convert(name, text, variable)
    return values


def client_key(environment: Mapping[str, str]) -> str:
    """A key that a server started with the same variables admits."""
    return environment.get("TAILRACE_API_KEY", "").split(",")[0].strip() or environment.get("VLLM_API_KEY", "").strip()


def from_lmi_variables(environment: Mapping[str, str]) -> dict[str, Any]:
    """`OPTION_` is not ours alone, so one that looks like no setting is reported without stopping the server."""
    names = _LMI_VARIABLES | {name: name[7:].lower() for name in environment if name.startswith("OPTION_")}
    known = [*ABOUT, *compat_flags.NAMES]
    values: dict[str, Any] = {}
    for variable, name in names.items():
        if variable not in environment or is_unset(name, environment[variable]):
            continue
        if name in known or suggestion(name, known):
            values |= convert(name, environment[variable], variable)
        else:
            log.warning("tailrace: %s is not a setting, and has no effect", variable)
    return values
