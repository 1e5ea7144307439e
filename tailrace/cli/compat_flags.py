"""Settings as vLLM, LMI, TensorRT-LLM and FastDeploy spell them. Each becomes ours, is already so, or is refused."""

import json
import logging
from typing import Any

log = logging.getLogger(__name__)

_RENAMED = {
    "model_id": "model",
    "tensor_parallel_degree": "tensor_parallel_size",
    "tp_size": "tensor_parallel_size",
    "max_rolling_batch_size": "max_num_seqs",
    "max_batch_size": "max_num_seqs",
    "max_rolling_batch_prefill_tokens": "max_num_batched_tokens",
    "max_num_tokens": "max_num_batched_tokens",
    "max_seq_len": "max_model_len",
    "job_queue_size": "max_queued_requests",
    "quantize": "quantization",
    "tool_parser_plugin": "plugin",
    "uvicorn_log_level": "log_level",
}
_DTYPES = {"half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32", "fp32": "float32"}
_VALUES: dict[str, dict[str, Any]] = {
    "dtype": _DTYPES,
    "max_model_len": {"auto": None, "-1": None},
    "quantization": {"none": None},
    "log_level": {"critical": "error", "trace": "debug"},
}
# Tailrace always behaves as these values ask. No values: any will do, since it is a limit that is never reached.
_ALREADY_SO: dict[str, tuple[object, ...]] = {
    "enable_chunked_prefill": (True,),
    "enable_log_requests": (False,),
    "enable_logprob": (True,),
    "enable_prompt_tokens_details": (True,),
    "enable_reasoning": (True,),
    "enable_request_id_headers": (True,),
    "disable_fastapi_docs": (True,),
    "disable_log_requests": (True,),
    "disable_uvicorn_access_log": (True,),
    "disable_custom_all_reduce": (True, False),
    "pipeline_parallel_size": (1,),
    "pipeline_parallel_degree": (1,),
    "data_parallel_size": (1,),
    "block_size": (16,),
    "cpu_offload_gb": (0,),
    "kv_cache_dtype": ("auto",),
    "tokenizer_mode": ("auto",),
    "model_impl": ("auto",),
    "task": ("auto", "generate"),
    "runner": ("auto", "generate"),
    "num_scheduler_steps": (1,),
    "chat_template_content_format": ("auto",),
    "distributed_executor_backend": ("mp", "uni"),
    "guided_decoding_backend": ("auto", "guidance"),
    "scheduling_policy": ("fcfs",),
    "engine": ("python", "mpi"),
    "rolling_batch": ("auto", "vllm", "lmi-dist", "trtllm", "disable"),
    "swap_space": (),
    "max_log_len": (),
    "model_loading_timeout": (),
}
NAMES = (*_RENAMED, *_ALREADY_SO, "async_mode", "disable_log_stats", "speculative_config", "entrypoint")
# By a part of the name. Without these, the nearest spelling would be offered: --key-file for --ssl-keyfile.
_INSTEAD = {
    "lora": "LoRA is not supported; merge the adapter into the weights",
    "ssl_": "TLS is not supported; put a proxy in front",
    "allowed_origins": "CORS is not supported; put a proxy in front",
    "expert_parallel": "expert parallelism is not supported",
    "hf_token": "set HF_TOKEN, or log in with `hf auth login`",
    "kv_transfer_config": "use --kv-transfer-port and --kv-transfer-peer",
    "override_generation_config": "give sampling settings in each request, or in the model's generation_config.json",
    "default_chat_template_kwargs": "give chat_template_kwargs in each request",
}


def instead_of(name: str) -> str | None:
    """Advice for another engine's setting that has no counterpart."""
    return next((advice for part, advice in _INSTEAD.items() if part in name.replace("-", "_")), None)


def is_switch(name: str) -> bool:
    values = _ALREADY_SO.get(name, ())
    return name in ("async_mode", "disable_log_stats") or (bool(values) and isinstance(values[0], bool))


def translate(name: str, value: Any) -> dict[str, Any]:
    """Ours pass through."""
    if name in _ALREADY_SO:
        allowed = [str(each).lower() for each in _ALREADY_SO[name]]
        if allowed and str(value).lower() not in allowed:
            raise ValueError(f"Tailrace supports only {' or '.join(allowed)}")
        return {}
    match name:
        case "async_mode":
            return {"lmi_dialect": "async" if value else "rolling-batch"}
        case "disable_log_stats":
            return {"log_stats": not value}
        case "speculative_config":
            return {"speculative": _drafter(json.loads(value) if isinstance(value, str) else value)}
        case "entrypoint" if not str(value).startswith("djl_python."):
            raise ValueError("Tailrace runs no handler of yours; load formatters with --plugin")
        case "entrypoint":
            return {}
        case "tensor_parallel_degree" if value == "max":
            return {"tensor_parallel_size": _num_gpus() or 1}
    name = _RENAMED.get(name, name)
    return {name: _VALUES.get(name, {}).get(str(value).lower(), value)}


def _drafter(config: Any) -> str:
    method = config.get("method", "draft_model") if isinstance(config, dict) else None
    if method != "ngram" and not (method == "draft_model" and config.get("model")):
        raise ValueError('Tailrace drafts with {"method": "ngram"} or {"model": NAME}')
    lengths = {"num_speculative_tokens", "prompt_lookup_max", "prompt_lookup_min"}
    if unknown := set(config) - lengths - {"method", "model"}:
        raise ValueError(f"Tailrace does not support {', '.join(sorted(unknown))}")
    if given := lengths.intersection(config):
        log.warning("tailrace: drafts adapt their own length, which takes the place of %s", ", ".join(sorted(given)))
    return "ngram" if method == "ngram" else str(config["model"])


def _num_gpus() -> int:
    import subprocess
    import sys

    command = [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.run(command, capture_output=True, check=False).stdout or 0)
