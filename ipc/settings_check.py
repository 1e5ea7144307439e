"""The rules about settings that no field's type can express: those that exclude or need each other, and the guards."""

import re

from tailrace.ipc.about import flag_of
from tailrace.ipc.settings import ABOUT, TOKENS_PER_BLOCK, Settings

_NEEDS = (  # a setting, and another that it needs
    *((name, "ssl_certfile") for name in ("ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers")),
    ("ssl_cert_reqs", "ssl_ca_certs"),
    *((name, "allowed_origins") for name in ("allowed_methods", "allowed_headers", "allow_credentials")),
)
_ORIGIN = re.compile(r"\*|null|[A-Za-z][\w+.-]*://[^/*\s]+/?")


def check(settings: Settings) -> None:
    """Every engine passes through here before it starts."""
    _check_guards(settings)
    if settings.kv_cache_tokens is not None and settings.kv_cache_tokens < TOKENS_PER_BLOCK:
        raise ValueError(f"--kv-cache-tokens must be at least {TOKENS_PER_BLOCK}, the size of one block")
    if settings.max_model_len == 1:
        raise ValueError("--max-model-len must be at least 2: a token of prompt and one of output")
    if settings.replay and settings.quantization:
        raise ValueError("--replay runs no model, so --quantization would do nothing")
    if settings.one_shot_all_reduce and settings.batch_invariant:
        raise ValueError(
            "--one-shot-all-reduce adds small batches in an order of its own, so excludes --batch-invariant"
        )
    if settings.one_shot_all_reduce and (settings.nnodes or 1) > settings.data_parallel_size:
        raise ValueError("--one-shot-all-reduce reads the other GPUs' memory, so needs each replica on one host")
    if settings.data_parallel_size > 1 and settings.transfers_kv:
        raise ValueError(
            "KV transfer is between single replicas, so --data-parallel-size excludes --kv-transfer-port and "
            "--kv-transfer-peer: start an engine for each replica"
        )
    if settings.output_filter and settings.grpc_port is not None:
        raise ValueError("gRPC answers in token ids, which cannot be filtered, so --output-filter excludes --grpc-port")
    if settings.health_port and settings.health_port in (settings.port, settings.grpc_port) and not settings.headless:
        raise ValueError("--health-port must differ from --port and --grpc-port")
    if settings.lora_modules and not settings.enable_lora:
        raise ValueError("--lora-modules needs --enable-lora")
    if settings.replay_step_ms and not settings.replay:
        raise ValueError("--replay-step-ms needs --replay")
    if settings.plaintext_endpoint and not (settings.endpoint or "").startswith("tcp://"):
        raise ValueError("--plaintext-endpoint needs an --endpoint of the form tcp://HOST:PORT")


def _check_guards(settings: Settings) -> None:
    """The settings that say who may connect."""
    for name in (name for name, about in ABOUT.items() if about.is_guard):
        value = getattr(settings, name)
        if not all(str(each).strip() for each in (value if isinstance(value, list) else [value])):
            raise ValueError(
                f"{flag_of(name)} is empty, in a flag, a variable or the --config file: "
                "give it a value, or leave it out to serve without it"
            )
    for name, needed in _NEEDS:
        if getattr(settings, name) and not getattr(settings, needed):
            raise ValueError(f"{flag_of(name)} needs {flag_of(needed)}")
    if any("/" in host for host in settings.allowed_hosts):
        raise ValueError("--allowed-hosts takes names such as llm.example.com, not URLs or networks")
    if wrong := [origin for origin in settings.allowed_origins if not _ORIGIN.fullmatch(origin)]:
        raise ValueError(f"--allowed-origins takes `*` or origins such as https://app.example.com, not {wrong[0]!r}")
    for name in ("allowed_methods", "allowed_headers"):
        if wrong := [word for word in getattr(settings, name) if not re.fullmatch(r"\*|[\w-]+", word)]:
            raise ValueError(f"{flag_of(name)} takes `*` or names, with spaces between them, not {wrong[0]!r}")
    if settings.grpc_port is not None and settings.ssl_ciphers:
        raise ValueError("--ssl-ciphers cannot be applied to --grpc-port, whose library chooses its own")
