"""/tokenize and /detokenize, in vLLM's form."""

import msgspec
from msgspec import Struct

from tailrace.workers.chat.conversation import Conversation
from tailrace.workers.chat.template import prompt_with_images, render
from tailrace.workers.job import Call, Context, Reply
from tailrace.workers.limits import check_token_ids
from tailrace.workers.protocols.openai.fields import model_name, refuse_unsupported

# Clients count tokens to learn whether a text fits, so this is not the context's limit.
MAX_CHARACTERS = 2**22


class _Tokenize(Struct):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class _Detokenize(Struct):
    tokens: list[int]
    model: str | None = None


def tokenize(call: Call, context: Context) -> Reply:
    refuse_unsupported(call)
    asked = call.read(_Tokenize)
    model_name(asked.model, context)
    if (asked.prompt is None) == (call.body.get("messages") is None):
        raise ValueError("give either prompt or messages")
    if asked.prompt is not None:
        token_ids = _encode(asked.prompt, context, asked.add_special_tokens is not False)
    else:
        conversation, add_special_tokens = call.read(Conversation), bool(asked.add_special_tokens)
        text = render(conversation, call.created, context)
        prompt = prompt_with_images(conversation, text, context, add_special_tokens)
        token_ids = prompt.token_ids.tolist() if prompt else _encode(text, context, add_special_tokens)
    pieces = list(map(context.tokenizer.piece, token_ids)) if asked.return_token_strs else None
    answer = {"count": len(token_ids), "max_model_len": context.model.max_model_len}
    return Reply(msgspec.json.encode({**answer, "tokens": token_ids, "token_strs": pieces}))


def _encode(text: str, context: Context, add_special_tokens: bool) -> list[int]:
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"the text has {len(text)} characters; the limit is {MAX_CHARACTERS}")
    return context.tokenizer.encode(text, add_special_tokens)


def detokenize(call: Call, context: Context) -> Reply:
    asked = call.read(_Detokenize)
    model_name(asked.model, context)
    check_token_ids("tokens", asked.tokens, context.model)
    return Reply(msgspec.json.encode({"prompt": context.tokenizer.decode(asked.tokens)}))
