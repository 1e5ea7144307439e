"""From texts to the prompts of a model that embeds or scores. A text is cut to fit only if the request says so."""

import re
from collections.abc import Callable, Sequence
from typing import Annotated, Literal, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import replace

from tailrace.ipc.generation import Prompt
from tailrace.ipc.pooling import Segments
from tailrace.ipc.token_ids import TokenIds, pack
from tailrace.workers.account import reserve
from tailrace.workers.cost import prompts_size
from tailrace.workers.job import Call, Context
from tailrace.workers.limits import MAX_CHOICES, check_salt, check_token_ids
from tailrace.workers.preparing import Place, pause, require
from tailrace.workers.text.encoder import check_unicode
from tailrace.workers.text.jinja import render

T = TypeVar("T")
Count = Annotated[int, Meta(ge=0)]
_MAX_INPUTS_ON_LOOP = 32
_CHAT_OPENING = "<|im_start|>"
# The prompt that Qwen3-Reranker was trained on. Its first releases do not ship it.
_QWEN3_RERANKER = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: '
    "{{ instruction or 'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}"
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)
_MARK = "\ue000"  # of Unicode's private use, so no template has it
# Other servers' fields that would change the answer, each with the value that does not.
_UNSUPPORTED = {
    **dict.fromkeys(("messages", "chat_template", "chat_template_kwargs", "mm_processor_kwargs", "stream")),
    **dict.fromkeys(("input_type", "task", "late_chunking", "output_dimension", "rank_fields", "max_chunks_per_doc")),
    "embed_dtype": "float32",
    "output_dtype": "float",
    "endianness": "little",
}


class Options(Struct, kw_only=True):
    """The fields that all these routes have."""

    model: str | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None  # -1: to the length of the context
    truncation_side: Literal["left", "right"] | None = None
    prompt_name: str | None = None
    use_activation: bool | None = None
    cache_salt: str | None = None


def refuse_unsupported(call: Call, **only: object) -> None:
    """`only` has more such fields, of this route alone, for which false asks for something too."""
    if name := next((name for name, value in only.items() if call.body.get(name) not in (None, value)), None):
        raise ValueError(f"{name} is not supported on {call.route}")
    for name, neutral in _UNSUPPORTED.items():
        if call.body.get(name) and call.body[name] not in (neutral, "native"):
            hint = "; prompt_name picks one of the model's prompts" if name in ("input_type", "task") else ""
            raise ValueError(f"{name} is not supported on {call.route}{hint}")


class Inputs:
    """Makes one request's prompts."""

    def __init__(self, options: Options, context: Context, instruction: str | None = None) -> None:
        assert context.model.pooling is not None
        self._context, self._options, self._pooling = context, options, context.model.pooling
        self._limit, most = context.model.max_model_len, options.truncate_prompt_tokens
        if most is not None and most != -1:
            if not 1 <= most <= self._limit:
                raise ValueError(f"truncate_prompt_tokens must be -1, or from 1 to {self._limit}, not {most}")
            self._limit = most
        if options.prompt_name not in (None, *self._pooling.prompts):
            known = ", ".join(self._pooling.prompts) or "none"
            raise ValueError(f"the model has no prompt named {options.prompt_name!r:.100}; it has {known}")
        named = self._pooling.prompts.get(options.prompt_name or "", self._pooling.default_prompt)
        self._prefix = named if instruction is None else instruction
        self._last_query: tuple[str, TokenIds] | None = None
        check_salt(options.cache_salt)

    def each(self, make: Callable[[T], Prompt], inputs: Sequence[T], what: str) -> list[Prompt]:
        """An error says which of the inputs it is about."""
        if not 1 <= len(inputs) <= MAX_CHOICES:
            raise ValueError(f"a request must have from 1 to {MAX_CHOICES} {what}s, not {len(inputs)}")
        if len(inputs) > _MAX_INPUTS_ON_LOOP:
            require(Place.SLICED)
        prompts, num_tokens, num_reserved = [], 0, 0
        for index, each in enumerate(inputs):
            try:
                prompts.append(self._checked(make(each)))
            except ValueError as error:
                raise ValueError(f"{what} at index {index}: {error}" if len(inputs) > 1 else str(error)) from None
            # A query is repeated for each document, so the prompts can be far larger than the body.
            if (num_tokens := num_tokens + len(prompts[-1].token_ids)) > num_reserved:
                num_reserved = min(2 * num_tokens, num_tokens + (len(inputs) - index - 1) * self._limit)
                reserve("its prompts", prompts_size(len(inputs), num_reserved))
            pause()
        return prompts

    def from_ids(self, token_ids: list[int]) -> Prompt:
        """They are used as given."""
        if self._options.prompt_name is not None:
            raise ValueError("prompt_name goes with texts, not with token ids")
        return Prompt(self._cut(pack(token_ids), self._room(0)))

    def from_text(self, text: str, add_special_tokens: bool) -> Prompt:
        opening, closing = self._context.tokenizer.prompts.frame if add_special_tokens else (pack(), pack())
        body = self._cut(self._encode(self._prefix + text), self._room(len(opening) + len(closing)))
        token_ids = opening + body + closing
        if self._pooling.pools_prompt or not self._prefix:
            return Prompt(token_ids)
        first_pooled = min(len(opening) + len(self._encode(self._prefix)), len(token_ids) - 1)
        return Prompt(token_ids, segments=Segments(first_pooled=first_pooled))

    def from_pair(self, pair: tuple[str, str], max_query_tokens: int | None, max_document_tokens: int | None) -> Prompt:
        query, document = pair
        if template := self._pair_template(query):
            return self._from_template(
                template, self._head(query, max_query_tokens), self._head(document, max_document_tokens)
            )
        if self._last_query is None or self._last_query[0] != query:
            self._last_query = query, self._encode(self._prefix + query)[: max_query_tokens or None]
        first, second = self._last_query[1], self._encode(document)[: max_document_tokens or None]
        opening, middle, closing, num_first_type = self._context.tokenizer.pair_frame
        if (room := self._room(len(opening) + len(middle) + len(closing))) is not None:
            # The longer text gives way first, and gets the odd token if both are cut.
            shorter = min(len(first), len(second), room // 2)
            lengths = (room - shorter, shorter) if len(first) > len(second) else (shorter, room - shorter)
            first, second = map(self._cut, (first, second), lengths)
        second_text = None if num_first_type is None else len(opening) + len(first) + num_first_type
        return Prompt(opening + first + middle + second + closing, segments=Segments(second_text))

    def _pair_template(self, query: str) -> str | None:
        template = self._context.tokenizer.chat_template or ""
        if all(re.search(f"[\"']{role}[\"']", template) for role in ("query", "document")):
            return template
        # vLLM's clients write Qwen3-Reranker's prompt themselves, half in the query and half in the document.
        is_qwen = self._pooling.answer_tokens and self._context.tokenizer.token_id(_CHAT_OPENING) is not None
        return _QWEN3_RERANKER if is_qwen and not query.startswith(_CHAT_OPENING) else None

    def _from_template(self, template: str, query: str, document: str) -> Prompt:
        """If it is cut, it keeps all that follows the document, since the score is read at the last token."""
        token_ids = self._encode(self._render(template, query, document), is_masked=True)
        if self._options.truncate_prompt_tokens is None or len(token_ids) <= self._limit:
            return Prompt(token_ids)
        head, _, tail = self._render(template, query, _MARK).rpartition(_MARK)
        num_before, num_after = (len(self._encode(part, is_masked=True)) for part in (head.rstrip(), tail))
        end = len(token_ids) - num_after
        kept = self._cut(token_ids[num_before:end], self._room(num_before + num_after))
        return Prompt(token_ids[:num_before] + kept + token_ids[end:])

    def _render(self, template: str, query: str, document: str) -> str:
        texts = {"system": self._prefix, "query": query, "document": document}
        check_unicode("".join(texts.values()))  # or a lone surrogate could pass for a mask
        if not self._context.settings.allow_control_tokens:
            texts = {role: self._context.tokenizer.controls.mask(text) for role, text in texts.items()}
        messages = [{"role": role, "content": text} for role, text in texts.items() if text or role != "system"]
        variables = self._context.tokenizer.named_tokens | {"instruction": texts["system"]}
        text = render(template, messages, variables, continue_final_message=False)
        if texts["document"].strip() not in text:
            raise ValueError("the model's template left the document out: it must print each message's content as text")
        return text

    def _head(self, text: str, max_tokens: int | None) -> str:
        if max_tokens and len(token_ids := self._encode(text)) > max_tokens:
            return self._context.tokenizer.decode(token_ids[:max_tokens])
        return text

    def _encode(self, text: str, is_masked: bool = False) -> TokenIds:
        text = text.lower() if self._pooling.is_lower_case else text
        salt = self._options.cache_salt
        return self._context.encode_prompt(text, False, salt, is_masked=is_masked, is_only_counted=True)

    def _room(self, num_fixed: int) -> int | None:
        """For the tokens that may be cut. None if the request allows no cut."""
        if self._options.truncate_prompt_tokens is None:
            return None
        if num_fixed >= self._limit:
            raise ValueError(
                f"the input cannot be cut to {self._limit} tokens, since {num_fixed} must be kept besides its text"
            )
        return self._limit - num_fixed

    def _cut(self, token_ids: TokenIds, room: int | None) -> TokenIds:
        if room is None or len(token_ids) <= room:
            return token_ids
        return token_ids[len(token_ids) - room :] if self._options.truncation_side == "left" else token_ids[:room]

    def _checked(self, prompt: Prompt) -> Prompt:
        if not prompt.token_ids:
            raise ValueError("the input is empty")
        if len(prompt.token_ids) > self._limit:
            raise ValueError(
                f"the input has {len(prompt.token_ids)} tokens, and this model's maximum context length is "
                f"{self._limit} tokens; with truncate_prompt_tokens set to -1, it would be cut to fit"
            )
        check_token_ids("the input", prompt.token_ids, self._context.model)
        return replace(prompt, is_whole=self._pooling.needs_whole_prompts)
