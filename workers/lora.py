"""Which LoRA adapter a request names, in any of the ways that clients have.

Whether it is loaded is left to the scheduler, so a worker that takes a stream over agrees with the one before it even
if the adapter has been unloaded since.
"""

import re
from collections.abc import Iterator

from tailrace.ipc.lora import ADAPTER_FIELDS, MAX_NAME_LENGTH, PLACEHOLDER_MODELS, not_loaded
from tailrace.workers.job import Call, Context, Job, RefusalError

_IN_CUSTOM_ATTRIBUTES = re.compile(r"(?:^|[;,])\s*adapter\s*=([^;,]*)")
# llama.cpp's, SGLang's and TensorRT-LLM's fields, which name a file or a scale.
_REFUSED_FIELDS = ("lora", "lora_path", "lora_request")


def choose_adapter(job: Job, call: Call, context: Context) -> None:
    """Sets `job.adapter`, under whose name the job is then answered."""
    try:
        names = set(_names_given(job, call, context)) - {""}
        if len(names) > 1:
            raise ValueError(f"a request takes one LoRA adapter, and this names {str(sorted(names))[:600]}")
    except ValueError as error:
        raise _refusal(job, 400, str(error)) from None
    for name in names:
        if not context.settings.enable_lora:
            message = f"there is no LoRA adapter {name[:100]!r}: adapters need a server started with --enable-lora"
            raise _refusal(job, 400, message)
        if len(name) > MAX_NAME_LENGTH or not name.isprintable():
            raise _refusal(job, 404, not_loaded(name))
        job.adapter = job.model = name


def refuse_adapter(call: Call) -> None:
    if any(_names_beside_model(call)):
        raise ValueError("LoRA adapters are not supported for models that embed or score")


def _names_given(job: Job, call: Call, context: Context) -> Iterator[str]:
    """LMI's clients give "" for the base model."""
    if job.model is not None and job.model not in context.settings.model_names:
        yield job.model
    in_path, base_names = call.headers.get("model", ""), {*context.settings.model_names, *PLACEHOLDER_MODELS}
    if context.settings.enable_lora and base_names.isdisjoint((in_path, in_path.rpartition("/")[0])):  # with a version
        yield in_path
    yield from _names_beside_model(call)


def _names_beside_model(call: Call) -> Iterator[str]:
    body, headers = call.body, call.headers
    parameters = body.get("parameters")
    for fields in (body, parameters) if isinstance(parameters, dict) else (body,):
        if refused := next(filter(fields.get, _REFUSED_FIELDS), None):
            raise ValueError(f"{refused} is not supported: give the name of a LoRA adapter that is loaded as model")
        for key in ADAPTER_FIELDS:
            given = fields.get(key)
            names = [] if given is None else given if isinstance(given, list) else [given]
            if not all(isinstance(name, str) for name in names) or len(set(names)) > 1:
                raise ValueError(f"{key} must be the name of one LoRA adapter, for all of the request's prompts")
            yield from names[:1]
    yield headers.get("adapter", "")
    yield headers.get("x-amzn-sagemaker-adapter-identifier", "")
    yield from map(str.strip, _IN_CUSTOM_ATTRIBUTES.findall(headers.get("x-amzn-sagemaker-custom-attributes", "")))


def _refusal(job: Job, status: int, message: str) -> RefusalError:
    error = job.describe_error(status, message)
    return RefusalError(error.status, error.message, error.data)
