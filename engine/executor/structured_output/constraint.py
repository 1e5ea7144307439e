"""One sequence's place in its grammar or its thinking: a logits processor, and a source of drafts."""

from collections.abc import Sequence

from tailrace.engine.executor.sampling.logits_edits import LogitsEdits
from tailrace.engine.executor.structured_output.budget import OVERSPENT, Budget
from tailrace.engine.executor.structured_output.stages import Failed, Stage


class Constraint:
    """Moves a `Stage` along with the sequence's tokens, and charges the time to the request's `Budget`."""

    def __init__(self, stage: Stage, num_prompt_tokens: int, budget: Budget) -> None:
        self._stage, self._num_tokens, self._budget = stage, num_prompt_tokens, budget

    def forced(self, token_ids: Sequence[int]) -> list[int]:
        self._follow(token_ids)
        self._budget.start()
        forced = self._stage.forced()
        self._budget.stop()
        return forced

    def edit(self, edits: LogitsEdits, first: int, token_ids: Sequence[int], drafts: list[int]) -> None:
        self._follow(token_ids)
        self._budget.start()
        self._stage.restrict(edits, first)
        stage = self._stage.fork() if drafts else self._stage
        for draw, token in enumerate(drafts, first + 1):
            if not edits.allows(draw - 1, token):
                break  # this draft will be rejected, and the draws after it unused
            stage = stage.after(token)
            stage.restrict(edits, draw)
        self._budget.stop()

    def _follow(self, token_ids: Sequence[int]) -> None:
        if self._budget.is_spent:
            self._stage = Failed(OVERSPENT)
        elif new := token_ids[self._num_tokens :]:
            self._budget.start()
            for token in new:
                self._stage = self._stage.after(token)
            self._num_tokens = len(token_ids)
            self._budget.stop(len(new))
