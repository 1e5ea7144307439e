"""A request in the scheduler, and its choices, each a sequence of tokens."""

from array import array
from dataclasses import dataclass, field
from hashlib import sha256

from tailrace.engine.scheduler.kv_cache.block_pool import BlockPool
from tailrace.ipc.event_log import Event, Submit, Tokens
from tailrace.ipc.generation import Finish, Logprob, Prompt
from tailrace.ipc.kv_events import Stored
from tailrace.ipc.plans import NewSequence
from tailrace.ipc.settings import TOKENS_PER_BLOCK


@dataclass(eq=False, slots=True)
class Request:
    submit: Submit
    seed: int
    unsent: list[Event]  # what waits to go to its worker; all of that worker's requests share the list
    arrived_at: float = 0.0
    events: list[Event] = field(default_factory=list)
    sequences: list["Sequence"] = field(default_factory=list)
    num_crashes: int = 0  # of ranks that were running it, without its getting any further
    log_length_to_clear: int = 0  # with this many events, it is past the point where they crashed

    @property
    def id(self) -> int:
        return self.submit.request_id

    @property
    def is_finished(self) -> bool:
        return all(sequence.is_finished for sequence in self.sequences)


class Sequence:
    """Prefill, decode, a prefix hit and resuming after preemption are one case here: tokens that are not yet cached.

    `id` is None unless it is running. `num_cached + num_in_flight` bounds what the ranks will have written once the
    plans already sent have run.
    """

    __slots__ = (
        *("block_hashes", "blocks", "choice", "endings", "followers", "id", "image_marks", "is_finished"),
        *("max_length", "min_length", "num_cached", "num_in_flight", "num_prompt_hits", "num_published", "prompt"),
        *("prompt_logprobs", "request", "request_id", "salt", "token_ids", "last_token_at"),
    )

    def __init__(
        self, request: Request, choice: int, endings: dict[int, Finish], max_model_len: int, salt: bytes
    ) -> None:
        sampling = request.submit.sampling
        self.request = request
        self.request_id = request.submit.request_id
        self.choice = choice
        self.prompt = request.submit.prompts[choice // request.submit.n]
        self.token_ids = list(self.prompt.token_ids)
        self.endings = endings
        self.min_length = len(self.token_ids) + sampling.min_tokens
        most = max_model_len if sampling.max_tokens is None else len(self.token_ids) + sampling.max_tokens
        self.max_length = min(most, max_model_len)
        self.is_finished = False
        self.last_token_at: float | None = None
        self.followers: list[Sequence] = []  # the prompt's other samples, which wait to share its blocks
        self.num_prompt_hits: int | None = None  # None once its first event is out
        self.prompt_logprobs: list[Logprob] | None = None  # being gathered
        self.salt = salt
        self.image_marks = _image_marks(self.prompt)
        self.block_hashes: list[bytes] = []
        self.id: int | None = None
        self.blocks: list[int] = []
        self.num_cached = self.num_in_flight = self.num_published = 0

    @property
    def leads(self) -> bool:
        """It is its prompt's first sample, and has had no event."""
        return self.choice % self.request.submit.n == 0 and len(self.token_ids) == len(self.prompt.token_ids)

    @property
    def num_reusable_blocks(self) -> int:
        """The last token is always computed, since the next is drawn from its logits."""
        return (len(self.token_ids) - 1) // TOKENS_PER_BLOCK

    @property
    def num_prompt_blocks(self) -> int:
        """Those that were reusable before it had any output."""
        return (len(self.prompt.token_ids) - 1) // TOKENS_PER_BLOCK

    def extend(self, sampled: list[int]) -> Tokens:
        """Append and log the tokens up to the first that ends the choice. The event is sent after the step."""
        ours, request = self.token_ids, self.request
        event = Tokens(self.request_id, self.choice, sampled)
        ours += sampled
        if len(ours) >= self.max_length or not self.endings.keys().isdisjoint(sampled):
            self._cut(event)
        self.num_cached = len(ours) - 1
        request.events.append(event)
        request.unsent.append(event)
        return event

    def _cut(self, event: Tokens) -> None:
        ours = self.token_ids
        start, end = len(ours) - len(event.token_ids), min(len(ours), self.max_length)
        event.finish = Finish.LENGTH if end == self.max_length else None
        for position in range(max(start, self.min_length), end):
            if ours[position] in self.endings:
                end, event.finish = position + 1, self.endings[ours[position]]
                break
        del ours[end:]
        event.token_ids = ours[start:]

    def hash_blocks(self, num_blocks: int) -> list[bytes]:
        """Of the first full blocks at least. A hash covers the salt, and every token and image up to its block."""
        hashes = self.block_hashes
        for index in range(len(hashes), num_blocks):
            tokens = array("I", self.token_ids[index * TOKENS_PER_BLOCK : (index + 1) * TOKENS_PER_BLOCK])
            parent = hashes[-1] if hashes else self.salt
            hashes.append(sha256(parent + tokens.tobytes() + self.image_marks.get(index, b"")).digest())
        return hashes

    def publish(self, pool: BlockPool, blocks: list[int], first: int) -> None:
        """`blocks` are its leading ones, all computed; those from `first` on are new to the prefix cache."""
        hashes = self.hash_blocks(len(blocks))
        for index in range(first, len(blocks)):
            if pool.publish(blocks[index], hashes[index]) and pool.kv_events and self.request.submit.cache_salt is None:
                token_ids = self.token_ids[index * TOKENS_PER_BLOCK : (index + 1) * TOKENS_PER_BLOCK]
                pool.kv_events.store(index, Stored(hashes[index], hashes[index - 1] if index else None, token_ids))

    def describe(self) -> NewSequence:
        assert self.id is not None
        submit = self.request.submit
        return NewSequence(
            sequence_id=self.id,
            request_id=self.request_id,
            choice=self.choice,
            sample=self.choice % submit.n,
            seed=self.request.seed,
            token_ids=list(self.token_ids),
            num_prompt_tokens=len(self.prompt.token_ids),
            num_cached_tokens=self.num_cached,
            sampling=submit.sampling,
            scores_prompt=self.prompt_logprobs is not None,
            images=[image for image in self.prompt.images if max(image.positions) >= self.num_cached],
        )


def _image_marks(prompt: Prompt) -> dict[int, bytes]:
    """Each image, and where it stands, marks the block in which it begins."""
    marks: dict[int, bytes] = {}
    for image in prompt.images:
        index = min(image.positions) // TOKENS_PER_BLOCK
        marks[index] = sha256(marks.get(index, b"") + image.digest + array("I", image.positions).tobytes()).digest()
    return marks
