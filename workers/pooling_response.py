"""The answer to a request for embeddings or scores. It is sent whole, so a worker that takes it over starts afresh."""

import asyncio
import logging
from functools import partial

from tailrace.ipc.client import Error
from tailrace.ipc.event_log import Event, Failed, Pooled, WeightVersion, unpacked
from tailrace.ipc.generation import LAUNCH_VERSION
from tailrace.workers.job import PoolingJob
from tailrace.workers.preparing import Place
from tailrace.workers.response import Shared, describe

log = logging.getLogger(__name__)
_MAX_BYTES_ON_LOOP = 2**19  # an answer of this size takes about a millisecond to write
_MIXED = Error(503, "the weights were replaced part-way, and results of two models do not compare: send it again")


class PoolingResponse:
    """Gathers a result for each prompt, in whatever order they come, and then writes them all."""

    def __init__(self, request_id: int, job: PoolingJob, shared: Shared) -> None:
        self._id, self._shared, self._answer_bytes = request_id, shared, job.answer_bytes
        self._results, self._num_missing = [b""] * len(job.prompts), len(job.prompts)
        num_tokens = sum(len(prompt.token_ids) for prompt in job.prompts)
        self._versions = [LAUNCH_VERSION]  # of the weights
        closing: dict[str, object] = {"usage": {"prompt_tokens": num_tokens, "total_tokens": num_tokens}}
        if shared.context.settings.server_dev_mode:
            closing["weight_versions"] = self._versions
        self._write = partial(job.write, self._results, closing)
        self._task: asyncio.Task[None] | None = None

    def take(self, packed: Event) -> None:
        for event in unpacked([packed]):
            if isinstance(event, Failed):
                self._shared.end(self._id, Error(event.failure.status, event.failure.message))
            elif isinstance(event, WeightVersion):
                if self._num_missing < len(self._results):
                    self._shared.end(self._id, _MIXED)
                    return
                self._versions[0] = event.version
            elif isinstance(event, Pooled):
                self._results[event.choice] = event.data
                self._num_missing -= 1
                if not self._num_missing:
                    self._task = asyncio.create_task(self._answer())

    def close(self) -> None:
        task, self._task = self._task, None
        if task is not None:
            task.cancel()

    async def _answer(self) -> None:
        outbox, error = self._shared.outbox, None
        try:
            if self._answer_bytes <= _MAX_BYTES_ON_LOOP:
                data = self._write()
            else:
                data = await self._shared.preparer.run(self._write, self._id, self._answer_bytes, Place.SLICED)
            outbox.head(self._id, "application/json")
            outbox.data(self._id, 1 + len(self._results), data)
        except Exception as fault:
            log.exception("request %d failed in postprocessing", self._id)
            error = Error(500, f"postprocessing failed: {describe(fault)}")
        self._task = None
        self._shared.end(self._id, error)
        outbox.flush()
