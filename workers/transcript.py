"""One request's log, read into calls of its formatter.

The calls, and so the response's bytes, depend on the request and its log alone. That is what lets another worker
rebuild a stream, and what decides its end: the state of its choices, never a formatter's output.
"""

from collections.abc import Callable, Iterator
from functools import cached_property

from tailrace.ipc.event_log import Started, Tokens
from tailrace.plugins.formatter import Delta, RequestInfo, Token, Usage
from tailrace.workers.best_of import BestOf
from tailrace.workers.choice import Choice, spell_prompt, speller
from tailrace.workers.job import Call, Context, Job


class _PackedRequestInfo(RequestInfo, frozen=True, kw_only=True, dict=True):
    """It is given packed ids, and makes lists of them only for a formatter that looks: a list is ten times the size."""

    @cached_property  # type: ignore[misc]
    def prompt_token_ids(self) -> list[list[int]]:
        return list(map(list, super().prompt_token_ids))

    @property
    def prompt_lengths(self) -> list[int]:
        return list(map(len, super().prompt_token_ids))


class Transcript:
    """Gives each event to its `Choice`, and the resulting delta to the formatter. It counts the usage."""

    def __init__(self, job: Job, call: Call, context: Context, stop_choice: Callable[[int], None]) -> None:
        self.is_complete = False
        self._job = job
        self._call = call
        self._context = context
        self._stop_choice = stop_choice
        self._choices: list[Choice] = []
        self._num_unfinished = len(job.prompts) * job.num_samples
        self._cached_tokens: dict[int, int] = {}
        self._prompt_tokens: dict[int, list[Token]] = {}
        self._best_of = BestOf(len(job.prompts), job.num_samples, job.n) if job.num_samples > job.n else None
        self._take_delta = job.formatter.format if self._best_of is None else self._best_of.hold

    def start(self, event: Started) -> object:
        """Like `advance`, returns what the formatter wrote, which may have to be awaited before the next call."""
        job, context = self._job, self._context
        spell = speller(context.tokenizer)
        self._choices = [Choice(index, job, context, spell) for index in range(self._num_unfinished)]
        job.formatter.request = _PackedRequestInfo(
            id=job.id,
            created=self._call.created,
            model=job.model or context.settings.model_names[0],
            body=self._call.body,
            stream=job.stream,
            prompts=job.prompt_texts,
            prompt_token_ids=[prompt.token_ids for prompt in job.prompts],  # type: ignore[misc]
            n=job.n,
            seed=event.seed,
            tokenizer=context.tokenizer,
        )
        return job.formatter.start()

    def advance(self, event: Tokens) -> object:
        choice = self._choices[event.choice]
        if choice.is_finished:  # the scheduler sent these before it heard that a stop string had matched
            return None
        is_first = not choice.num_tokens
        delta = choice.advance(event)
        if is_first:
            self._add_prompt(event, delta)
        if choice.is_finished:
            self._num_unfinished -= 1
            self.is_complete = not self._num_unfinished
            if event.finish is None:
                self._stop_choice(choice.index)
        return self._take_delta(delta)

    def finish(self) -> Iterator[object]:
        """The calls that follow the last choice's end, each made when the one before it is done."""
        num_tokens = sum(choice.num_tokens for choice in self._choices)
        if self._best_of is not None:
            winners = self._best_of.winners()
            num_tokens = sum(len(delta.token_ids) for delta in winners)
            yield from (self._job.formatter.format(delta) for delta in winners)
        num_prompt_tokens = sum(len(prompt.token_ids) for prompt in self._job.prompts)
        yield self._job.formatter.finish(Usage(num_prompt_tokens, num_tokens, sum(self._cached_tokens.values())))

    def _add_prompt(self, event: Tokens, delta: Delta) -> None:
        """A prompt's first choice is the first to have an event, and brings what is known of the prompt."""
        prompt = event.choice // self._job.num_samples
        delta.cached_tokens = self._cached_tokens.setdefault(prompt, event.num_cached_tokens)
        if event.prompt_logprobs is not None:
            token_ids = self._job.prompts[prompt].token_ids.tolist()
            self._prompt_tokens[prompt] = spell_prompt(self._context.tokenizer, token_ids, event.prompt_logprobs)
        delta.prompt_tokens = self._prompt_tokens.get(prompt)
