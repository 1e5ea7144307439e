import pytest

from tailrace.engine.rank_core import RankCore
from tailrace.ipc import commands, plans
from tailrace.ipc.commands import Result
from tailrace.ipc.generation import Grammar
from tailrace.ipc.kv_events import Cleared, Stored
from tailrace.ipc.standing_commands import StandingCommands
from tests.engine.scheduler.test_scheduling import PROMPT, body, records, toy

GRAMMAR = Grammar("regex", ".*")


class Processes:
    def __init__(self, *names):
        self.heard, self.outcomes = {name: [] for name in names}, []
        self.commands = StandingCommands(lambda: self.heard, lambda name, command: self.heard[name].append(command.id))

    def issue(self):
        return self.commands.issue(commands.Command(), self.outcomes.append)

    def answer(self, command_id, **errors):
        for name, error in errors.items():
            self.commands.on_result(name, Result(command_id, error))

    def add(self, name):
        self.heard[name] = []
        self.commands.catch_up(name)


def test_a_new_process_gets_in_order_the_commands_that_neither_failed_nor_were_revoked():
    processes = Processes("a", "b")
    done, failed, revoked, still_open = (processes.issue() for _ in range(4))
    processes.answer(done, a=None, b=None)
    processes.answer(failed, a="no", b=None)
    processes.commands.revoke(revoked, commands.Command())
    processes.answer(revoked, a=None, b=None)
    processes.add("c")
    assert (processes.heard["c"], processes.outcomes) == ([done, still_open], [None, "no"])


def test_an_open_command_waits_for_a_new_process_too_and_fails_if_that_dies():
    processes = Processes("a")
    command_id = processes.issue()
    processes.add("b")
    processes.answer(command_id, a=None)
    assert (processes.outcomes, processes.commands.awaits("b")) == ([], True)
    processes.commands.fail("b", "it died")
    assert processes.outcomes == ["it died"]


def test_a_client_reads_and_resets_the_prefix_cache():
    rig = toy(grpc_port=1)
    rig.ask("generate", body())
    before = rig.command(commands.ReadKvEvents())
    assert [change.token_ids for change in before.changes if isinstance(change, Stored)] == [PROMPT[:16], PROMPT[16:32]]
    assert rig.command(commands.ResetPrefixCache(id=5)) == Result(5)
    assert rig.command(commands.ReadKvEvents(before.cursor)).changes == [Cleared()]
    assert records(rig.ask("generate", body()))[-1]["cached_tokens"] == 0


def test_a_request_fails_if_new_ranks_cannot_compile_its_grammar():
    rig = toy()
    answer = rig.submit("generate", body(max_tokens=100, grammar={"kind": "regex", "text": ".*"}))
    rig.run_until(lambda: len(answer.chunks) > 3)
    rig.replace_ranks()
    rig.rank.compile_grammar = lambda command: "too large"
    rig.settle()
    assert (answer.error.message, rig.rank.plans) == ("too large", [])


class Unused(RankCore):
    run_plan = compile_grammar = None


def test_a_rank_that_does_not_sample_answers_a_grammar_at_once():
    sent = []
    Unused(3, 1, sent.append).handle(plans.CommandForRanks(plans.CompileGrammar(1, GRAMMAR, id=9)))
    assert sent == [plans.RankResult(3, Result(9))]


@pytest.mark.parametrize("message", [plans.StepResult(0, 0), plans.CommandForRanks(commands.ResetPrefixCache())])
def test_a_message_that_a_rank_does_not_know_is_an_error(message):
    with pytest.raises(TypeError, match="no handler"):
        Unused(0, 0, None).handle(message)
