"""Which request has which grammar, and which sequence which constraint. It drafts the tokens that these force."""

from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from tailrace.engine.executor.sequence import Row
from tailrace.engine.executor.structured_output.budget import OVERSPENT, Budget
from tailrace.engine.executor.structured_output.grammar_cache import Library
from tailrace.ipc.generation import Sampling
from tailrace.ipc.model import ModelInfo
from tailrace.ipc.plans import NewSequence

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from tailrace.engine.executor.structured_output.constraint import Constraint
    from tailrace.engine.executor.structured_output.stages import Stage


class Constraints:
    def __init__(self, model: ModelInfo, trust_remote_code: bool = False) -> None:
        self.library = Library(model, trust_remote_code)
        self.grammars: dict[int, LLMatcher] = {}  # by request
        self._budgets: WeakValueDictionary[int, Budget] = WeakValueDictionary()  # by request, while a choice runs
        self._running: dict[int, Constraint] = {}  # by sequence

    def start(self, new: NewSequence) -> None:
        if _is_constrained(new.sampling):
            from tailrace.engine.executor.structured_output.constraint import Constraint

            budget = self._budgets.setdefault(new.request_id, Budget())
            self._running[new.sequence_id] = Constraint(self._first_stage(new, budget), new.num_prompt_tokens, budget)

    def end(self, sequence_id: int) -> None:
        self._running.pop(sequence_id, None)

    def rule_for(self, sequence_id: int) -> "Constraint | None":
        return self._running.get(sequence_id)

    def draft(self, rows: list[Row], limits: list[int]) -> list[list[int]]:
        return [self._forced(row)[:limit] if limit else [] for row, limit in zip(rows, limits, strict=True)]

    def _forced(self, row: Row) -> list[int]:
        constraint = self._running.get(row.sequence.id)
        return constraint.forced(row.sequence.token_ids) if constraint else []

    def _first_stage(self, new: NewSequence, budget: Budget) -> "Stage":
        from tailrace.engine.executor.structured_output.stages import Failed, Terms

        grammar = self.grammars.get(new.request_id)
        if new.sampling.grammar and grammar is None:
            return Failed("the request's grammar has not been compiled")
        if budget.is_spent:
            return Failed(OVERSPENT)
        try:
            terms = Terms(self.library.vocabulary(), grammar, new.sampling.thinking)
        except (ValueError, OSError) as error:
            return Failed(str(error))
        budget.start()
        stage = terms.first_stage()  # copies the grammar, which may be large
        budget.stop(1)
        return stage


def _is_constrained(sampling: Sampling) -> bool:
    return sampling.grammar is not None or (sampling.thinking is not None and sampling.thinking.max_tokens is not None)
