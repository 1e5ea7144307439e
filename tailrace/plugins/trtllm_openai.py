"""TensorRT-LLM's four post-processors, which write OpenAI's chat and completion responses.

They are plain functions, because users call them from their own. Those for streams leave `[DONE]` to their caller.
"""

from typing import Any

import msgspec

from tailrace.ipc.deltas import CallPiece
from tailrace.plugins.trtllm import ChatPostprocArgs, CompletionPostprocArgs, Fields, as_plain
from tailrace.plugins.trtllm_results import CompletionOutput, GenerationResultBase, Logprob

Json = dict[str, Any]
Args = ChatPostprocArgs | CompletionPostprocArgs
Scores = list[dict[int, Logprob]]

_LOWEST_LOGPROB = -9999.0
_encode = msgspec.json.Encoder().encode


def chat_stream_post_processor(rsp: GenerationResultBase, args: ChatPostprocArgs) -> list[str]:
    choices: list[Json] = []
    if args.first_iteration:
        args.first_iteration = False
        openings: list[Json] = [{"role": args.role}, *[{"content": echo} for echo in [_chat_echo(args)] if echo]]
        for delta in openings:
            choices += [{"index": output.index, "delta": delta, "finish_reason": None} for output in rsp.outputs]
    for output in rsp._changed:
        logprobs = _chat_logprobs(rsp, args, output.logprobs_diff) if args.return_logprobs else None
        choices.append(_choice(output.index, output, "delta", _chat_delta(rsp, output, args), logprobs))
    return _frames(rsp, args, "chat.completion.chunk", choices)


def chat_response_post_processor(rsp: GenerationResultBase, args: ChatPostprocArgs) -> Fields:
    choices = []
    for output in rsp.outputs:
        message: Json = {"role": args.role, "content": _chat_echo(args) + output.text, "tool_calls": output.tool_calls}
        message |= dict.fromkeys(("reasoning", "reasoning_content"), output.reasoning or None)
        if name := _named_tool(output, args):
            call = {
                "id": _call_id(rsp, output),
                "type": "function",
                "function": {"name": name, "arguments": output.text},
            }
            message |= {"content": "", "tool_calls": [call]}
        logprobs = _chat_logprobs(rsp, args, output.logprobs) if args.return_logprobs else None
        choices.append(_choice(output.index, output, "message", message, logprobs))
    return Fields(_envelope(rsp, args, "chat.completion"), choices=choices, usage=_usage(rsp, args))


def completion_stream_post_processor(rsp: GenerationResultBase, args: CompletionPostprocArgs) -> list[str]:
    args.first_iteration = False
    choices = []
    for output in rsp._changed:
        echo = args.prompt or "" if args.echo and not output._num_old_tokens else ""
        choices.append(_completion(rsp, args, output, echo + output.text_diff, output._num_old_tokens))
    return _frames(rsp, args, "text_completion", choices)


def completion_response_post_processor(rsp: GenerationResultBase, args: CompletionPostprocArgs) -> Fields:
    echo = args.prompt or "" if args.echo else ""
    choices = [_completion(rsp, args, output, echo + output.text, 0) for output in rsp.outputs]
    return Fields(_envelope(rsp, args, "text_completion"), choices=choices, usage=_usage(rsp, args))


def _chat_echo(args: ChatPostprocArgs) -> str:
    return args.last_message_content or "" if args.echo else ""


def _chat_delta(rsp: GenerationResultBase, output: CompletionOutput, args: ChatPostprocArgs) -> Json:
    delta: Json = {"content": output.text_diff}
    pieces = output._new_call_pieces
    # No text may mean that the engine's parser is holding back the start of a call of its own.
    if (output.text_diff or output.finish_reason) and (name := _named_tool(output, args)):
        opening = () if output._had_text else (_call_id(rsp, output), name)
        delta, pieces = {}, [CallPiece(0, output.text_diff, *opening)]
    if output.reasoning_diff:
        delta["reasoning"] = delta["reasoning_content"] = output.reasoning_diff
    if pieces:
        delta["tool_calls"] = list(map(_call_delta, pieces))
    return delta


def _call_delta(piece: CallPiece) -> Json:
    if piece.name is None:
        return {"index": piece.index, "function": {"arguments": piece.arguments}}
    function = {"name": piece.name, "arguments": piece.arguments}
    return {"index": piece.index, "id": piece.id, "type": "function", "function": function}


def _named_tool(output: CompletionOutput, args: ChatPostprocArgs) -> str | None:
    """When `tool_choice` names a function, the whole text is its arguments; unless the engine made the call itself."""
    if args.tool_choice is None or isinstance(args.tool_choice, str) or output._call_pieces:
        return None
    name: str = as_plain(args.tool_choice)["function"]["name"]
    return name


def _call_id(rsp: GenerationResultBase, output: CompletionOutput) -> str:
    return f"call_{rsp._begun.id[-20:]}{output.index:04x}"


def _completion(
    rsp: GenerationResultBase, args: CompletionPostprocArgs, output: CompletionOutput, text: str, start: int
) -> Json:
    logprobs = _completion_logprobs(rsp, output.logprobs[start:]) if args.return_logprobs else None
    index = args.prompt_idx * args.num_choices + output.index
    choice = _choice(index, output, "text", text if args.detokenize else "", logprobs)
    return choice if args.detokenize else choice | {"token_ids": output.token_ids[start:]}


def _choice(index: int, output: CompletionOutput, key: str, value: object, logprobs: Json | None) -> Json:
    reason = "tool_calls" if output._call_pieces and output.finish_reason == "stop" else output.finish_reason
    return {
        "index": index,
        key: value,
        "logprobs": logprobs,
        "finish_reason": reason,
        "stop_reason": output.stop_reason,
    }


def _chat_logprobs(rsp: GenerationResultBase, args: ChatPostprocArgs, positions: Scores) -> Json:
    def entry(token_id: int, scores: Logprob) -> Json:
        spelling = rsp._token_bytes[token_id]
        return {"token": spelling.decode(errors="replace"), "logprob": _floored(scores), "bytes": list(spelling)}

    content = []
    for position in positions:
        ranked = sorted(position.items(), key=lambda item: item[1].rank or 0)
        top = ranked[: rsp.sampling_params.logprobs] if args.top_logprobs else []
        content.append(entry(*next(iter(position.items()))) | {"top_logprobs": [entry(*item) for item in top]})
    return {"content": content}


def _completion_logprobs(rsp: GenerationResultBase, positions: Scores) -> Json:
    def spell(token_id: int) -> str:
        return rsp._token_bytes[token_id].decode(errors="replace")

    chosen = [next(iter(position.items())) for position in positions]
    return {
        "tokens": [spell(token_id) for token_id, _ in chosen],
        "token_logprobs": [_floored(scores) for _, scores in chosen],
        "top_logprobs": [{spell(each): _floored(scores) for each, scores in top.items()} for top in positions],
    }


def _floored(scores: Logprob) -> float:
    return scores.logprob if scores.logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


def _frames(rsp: GenerationResultBase, args: Args, kind: str, choices: list[Json]) -> list[str]:
    options = as_plain(args.stream_options) if args.stream_options else {}
    envelope = _envelope(rsp, args, kind)
    if options.get("include_usage") and options.get("continuous_usage_stats"):
        envelope["usage"] = _usage(rsp, args)
    chunks = [envelope | {"choices": [choice]} for choice in choices]
    if rsp._done and options.get("include_usage"):
        chunks.append(envelope | {"choices": [], "usage": _usage(rsp, args)})
    return [f"data: {_encode(chunk).decode()}\n\n" for chunk in chunks]


def _envelope(rsp: GenerationResultBase, args: Args, kind: str) -> Json:
    prefix = "cmpl" if kind == "text_completion" else "chatcmpl"
    return {
        "id": rsp._begun.id.replace("gen", prefix),
        "object": kind,
        "created": rsp._begun.created,
        "model": args.model,
    }


def _usage(rsp: GenerationResultBase, args: Args) -> Json:
    prompt = args.num_prompt_tokens or len(rsp._begun.prompt_token_ids)
    completion = sum(output.length for output in rsp.outputs)
    counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
    return {**counts, "prompt_tokens_details": {"cached_tokens": rsp.cached_tokens}}


BUILT_IN: dict[str, Any] = {
    function.__name__: function
    for function in (
        *(chat_stream_post_processor, chat_response_post_processor),
        *(completion_stream_post_processor, completion_response_post_processor),
    )
}
