"""What a subscriber to KV events hears when it is new, up to date, or far behind."""

from tailrace.engine.scheduler.kv_cache.events import KvEvents
from tailrace.ipc.kv_events import Cleared, Removed, Stored

HEAD, TAIL = Stored(b"head", None, [1]), Stored(b"tail", b"head", [2])


def test_a_new_reader_gets_parents_first_and_no_orphans():
    kv_events = KvEvents()
    kv_events.store(1, TAIL)
    assert kv_events.since(None) == [Cleared()]
    kv_events.store(0, HEAD)
    assert kv_events.since(None) == [Cleared(), HEAD, TAIL]


def test_a_reader_gets_the_changes_until_it_falls_far_behind():
    kv_events = KvEvents()
    kv_events.store(0, HEAD)
    cursor = kv_events.cursor
    for _ in range(10_000):
        kv_events.store(1, TAIL)
        kv_events.remove(b"tail")
    assert kv_events.since(kv_events.cursor - 2) == [TAIL, Removed(b"tail")]
    assert kv_events.since(cursor) == [Cleared(), HEAD]
