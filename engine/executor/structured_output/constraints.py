"""Which request has which grammar, and which sequence which constraint. It drafts the tokens that these force."""

from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from tailrace.engine.executor.input_batch import Rows
from tailrace.engine.executor.spec_decode.drafter import Drafter
from tailrace.engine.executor.structured_output.budget import OVERSPENT, Budget
from tailrace.engine.executor.structured_output.grammar_cache import GrammarCache
from tailrace.ipc.generation import Sampling
from tailrace.ipc.model import ModelInfo
from tailrace.ipc.plans import NewSequence

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from tailrace.engine.executor.structured_output.constraint import Constraint
    from tailrace.engine.executor.structured_output.stages import Stage


class Constraints(Drafter):
    """The compiled grammars of live requests and the constraints of running sequences. It is also a `Drafter`."""

    def __init__(self, model: ModelInfo, trust_remote_code: bool = False) -> None:
        self.library = GrammarCache(model, trust_remote_code)
        self.grammars: dict[int, LLMatcher] = {}  # by request
        self._budgets: WeakValueDictionary[int, Budget] = WeakValueDictionary()  # by request, while a choice runs
        self._running: dict[int, Constraint] = {}  # by slot

    def start(self, slot: int, new: NewSequence) -> None:
        if _is_constrained(new.sampling):
            from tailrace.engine.executor.structured_output.constraint import Constraint

            budget = self._budgets.setdefault(new.request_id, Budget())
            self._running[slot] = Constraint(self._first_stage(new, budget), new.num_prompt_tokens, budget)

    def end(self, slot: int) -> None:
        self._running.pop(slot, None)

    def processor_for(self, slot: int) -> "Constraint | None":
        return self._running.get(slot)

    def draft(self, rows: Rows, limits: dict[int, int]) -> dict[int, list[int]]:
        return {
            row: self._running[slot].forced(rows.batch.tokens_of(slot))[: limits[row]]
            for row, slot in rows.among(self._running)
            if row in limits
        }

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
