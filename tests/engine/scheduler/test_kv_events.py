"""What a subscriber to KV events hears when it is new, up to date, or far behind."""

from tailrace.engine.scheduler.kv_cache.events import Journal
from tailrace.ipc.kv_events import Cleared, Removed, Stored

HEAD, TAIL = Stored(b"head", None, [1]), Stored(b"tail", b"head", [2])


def test_a_new_reader_gets_parents_first_and_no_orphans():
    journal = Journal()
    journal.store(1, TAIL)
    assert journal.since(None) == [Cleared()]
    journal.store(0, HEAD)
    assert journal.since(None) == [Cleared(), HEAD, TAIL]


def test_a_reader_gets_the_changes_until_it_falls_far_behind():
    journal = Journal()
    journal.store(0, HEAD)
    cursor = journal.cursor
    for _ in range(10_000):
        journal.store(1, TAIL)
        journal.remove(b"tail")
    assert journal.since(journal.cursor - 2) == [TAIL, Removed(b"tail")]
    assert journal.since(cursor) == [Cleared(), HEAD]
