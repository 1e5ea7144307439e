"""A `GenerateRequest` as a job. Numbers without presence are 0 when unset, which stands for their neutral value."""

import json
from typing import Any

from google.protobuf.message import DecodeError
from smg_grpc_proto import vllm_engine_pb2 as pb

from tailrace.ipc.generation import Grammar, Prompt, Sampling
from tailrace.workers.chat.builder import configured_dialects
from tailrace.workers.job import Call, Context, Job
from tailrace.workers.parsers.constraints import constrain
from tailrace.workers.protocols.grpc.formatter import GrpcFormatter
from tailrace.workers.protocols.grpc.kv_transfer import read_kv_transfer
from tailrace.workers.protocols.grpc.tensors import read_images

_TOKENS_OF_A_TAG = 32  # enough of a prompt's end to show whether it opens or closes the reasoning


def read_request(call: Call, context: Context) -> Job:
    """The body is `{"protobuf": bytes}`."""
    try:
        request = pb.GenerateRequest.FromString(call.body.get("protobuf"))
    except (DecodeError, TypeError):
        raise ValueError("the request is not a GenerateRequest") from None
    if request.data_parallel_rank:
        raise ValueError("data_parallel_rank must be 0: the engine chooses among its replicas itself")
    params, kv_transfer = request.sampling_params, read_kv_transfer(request, context.settings)
    sampling = _sampling(params, context)
    prompt = _prompt(request, context)
    call.body.clear()  # its tensors are large. Not sooner, since reading the prompt may make the handler start again.
    if sampling.grammar is not None:
        # With this flag the gateway has written the reasoning into the grammar itself.
        reasoning = None if params.grammar_from_first_token else configured_dialects(context)[0]
        sampling = constrain(sampling, reasoning, context.tokenizer.decode(prompt.token_ids[-_TOKENS_OF_A_TAG:]))
    return Job(
        id=f"grpc-{call.key}",
        prompts=[prompt],
        prompt_texts=[None],
        sampling=sampling,
        formatter=GrpcFormatter(request.stream, sampling.logprobs, kv_transfer.answer),
        stream=True,  # each choice's `complete` goes out as it finishes, streamed or not
        n=params.n or 1,
        stop=list(params.stop),
        include_stop_str_in_output=params.include_stop_str_in_output,
        skip_special_tokens=params.skip_special_tokens,
        is_kv_producer=kv_transfer.answer is not None,
        kv_producer=kv_transfer.producer,
    )


def _prompt(request: Any, context: Context) -> Prompt:
    is_text = request.WhichOneof("input") == "text"
    token_ids = list(context.encode_prompt(request.text, True, None) if is_text else request.tokenized.input_ids)
    keep = _optional(request.sampling_params, "truncate_prompt_tokens")
    if keep is not None:
        if keep < -1 or keep == 0 or request.HasField("mm_inputs"):
            raise ValueError("truncate_prompt_tokens must be -1 or at least 1, and cannot go with images")
        token_ids = token_ids[-(context.model.max_model_len - 1 if keep == -1 else keep) :]
    return read_images(request, token_ids, context)


def _sampling(params: Any, context: Context) -> Sampling:
    """Every setting that has a default is given, since the gateway in front applies those. The limits hold here."""
    temperature = _optional(params, "temperature")
    return context.sampling(
        max_tokens=_optional(params, "max_tokens"),
        min_tokens=params.min_tokens,
        temperature=1.0 if temperature is None else temperature,
        top_k=params.top_k if params.top_k < 2**31 else 0,  # -1, cast to unsigned
        top_p=params.top_p or 1.0,
        min_p=params.min_p,
        repetition_penalty=params.repetition_penalty or 1.0,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        logit_bias=dict(params.logit_bias),
        seed=_optional(params, "seed"),
        stop_token_ids=list(params.stop_token_ids),
        ignore_eos=params.ignore_eos,
        logprobs=_optional(params, "logprobs"),
        prompt_logprobs=_optional(params, "prompt_logprobs"),
        grammar=_grammar(params),
    )


def _grammar(params: Any) -> Grammar | None:
    match kind := params.WhichOneof("constraint"):
        case None:
            return None
        case "json_object":
            return Grammar("json_schema", '{"type":"object"}') if params.json_object else None
        case "choice":
            return Grammar("choice", json.dumps(list(params.choice.choices)))
    return Grammar(kind, getattr(params, kind))


def _optional(message: Any, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None
