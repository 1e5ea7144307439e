"""/v1/completions."""

from typing import Any

from tailrace.ipc.generation import Prompt
from tailrace.ipc.token_ids import TokenIds, pack
from tailrace.workers.job import Call, Context, Job
from tailrace.workers.limits import check_choices
from tailrace.workers.protocols.openai.completions_formatter import CompletionFormatter
from tailrace.workers.protocols.openai.fields import SharedFields, as_token_ids, refuse_unsupported

_DEFAULT_MAX_TOKENS = 16  # OpenAI's; an explicit null asks for the rest of the context


class CompletionRequest(SharedFields, kw_only=True):
    """The body, with the fields that chat lacks or reads otherwise."""

    prompt: str | list[Any] | None = None
    max_tokens: int | None = _DEFAULT_MAX_TOKENS
    logprobs: int | bool | None = None  # a switch from clients that share their options with chat

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.logprobs, bool):
            self.logprobs = 0 if self.logprobs else None

    def prompts(self) -> list[str | list[int]]:
        name = "prompt_token_ids" if self.prompt_token_ids else "prompt"
        given = self.prompt_token_ids or self.prompt
        if given is None:
            raise ValueError("prompt is required")
        if isinstance(given, str):
            return [given]
        if given and not isinstance(given[0], str | list):
            return [as_token_ids(name, given)]
        return [prompt if isinstance(prompt, str) else as_token_ids(name, prompt) for prompt in given]


def completions(call: Call, context: Context) -> Job:
    refuse_unsupported(call)
    asked = call.read(CompletionRequest)
    given = asked.prompts()
    check_choices(len(given), asked.num_choices, asked.best_of)
    token_ids, texts = zip(*(_read_prompt(prompt, asked, context) for prompt in given), strict=True)

    echo, prompt_logprobs = None, asked.prompt_logprobs
    if asked.echo:
        decode = context.tokenizer.decode
        skip = asked.skip_special_tokens is not False
        echo = [decode(ids, skip) if text is None else text for ids, text in zip(token_ids, texts, strict=True)]
        if asked.logprobs is not None and (prompt_logprobs is None or 0 <= prompt_logprobs < asked.logprobs):
            prompt_logprobs = asked.logprobs
    max_tokens = asked.max_tokens
    if max_tokens == -1 and asked.n_predict is None:
        # A chat ends by itself. A completion may not, and here -1 is as likely to be a length that was miscomputed.
        raise ValueError("max_tokens must be at least 0, not -1: send null for no limit")
    if "max_tokens" not in call.body and asked.n_predict is None:
        max_tokens = max(_DEFAULT_MAX_TOKENS, asked.min_tokens or 0)
    return Job(
        id=f"cmpl-{call.key}",
        prompts=[Prompt(ids) for ids in token_ids],
        prompt_texts=list(texts),
        sampling=asked.sampling(
            context,
            max_tokens=max_tokens,
            logprobs=asked.logprobs,
            prompt_logprobs=prompt_logprobs,
            grammar=asked.one_grammar(),
        ),
        **asked.job_fields(context, CompletionFormatter(asked.options(context, logprobs=asked.logprobs, echo=echo))),
    )


def _read_prompt(prompt: str | list[int], asked: CompletionRequest, context: Context) -> tuple[TokenIds, str | None]:
    """The ids, and the text if they still stand for all of it."""
    if isinstance(prompt, str):
        whole = context.encode_prompt(prompt, asked.add_special_tokens is not False, asked.cache_salt)
    else:
        whole = pack(prompt)
    limit = asked.max_prompt_tokens(context)
    if limit is not None and len(whole) > limit:
        return whole[-limit:], None
    return whole, prompt if isinstance(prompt, str) else None
