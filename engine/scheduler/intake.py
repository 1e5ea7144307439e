"""Turns what a worker submits into a request and its sequences."""

from hashlib import sha256

from tailrace.engine.scheduler.sequence import Request, Sequence
from tailrace.ipc.event_log import Event, Submit
from tailrace.ipc.generation import Finish
from tailrace.ipc.model import ModelInfo


class Intake:
    def __init__(self, model: ModelInfo, shares_prefixes: bool, first_seed: int) -> None:
        self.max_model_len = model.max_model_len
        self._eos_ids = model.eos_token_ids
        self._shares_prefixes = shares_prefixes
        self._next_seed = first_seed

    def new_request(self, submit: Submit, unsent: list[Event], now: float) -> Request:
        sampling, num_choices = submit.sampling, len(submit.prompts) * submit.n
        request = Request(submit, self._next_seed if sampling.seed is None else sampling.seed, unsent, now)
        if sampling.seed is None:
            self._next_seed += num_choices
        endings = dict.fromkeys(sampling.stop_token_ids, Finish.STOP_ID)
        endings |= dict.fromkeys(() if sampling.ignore_eos else self._eos_ids, Finish.EOS)
        # With the prefix cache off, a salt of its own still lets a request's samples share their prompt.
        salt = sha256(ascii(submit.cache_salt if self._shares_prefixes else submit.request_id).encode()).digest()
        request.sequences = [Sequence(request, i, endings, self.max_model_len, salt) for i in range(num_choices)]
        for first in range(0, num_choices, submit.n):
            request.sequences[first].followers = request.sequences[first + 1 : first + submit.n]
        return request
