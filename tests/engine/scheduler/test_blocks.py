from tailrace.engine.scheduler.kv_cache.block_pool import BlockPool
from tailrace.engine.scheduler.sequence import Request, Sequence
from tailrace.ipc.event_log import Submit
from tailrace.ipc.generation import Image, Prompt, Sampling


def publish(pool, *hashes):
    blocks = pool.take(len(hashes), [])
    for block, block_hash in zip(blocks, hashes, strict=True):
        pool.publish(block, block_hash)
    pool.release(blocks)
    return blocks


def test_an_idle_prefix_counts_as_free_and_loses_its_tail_first():
    pool = BlockPool(3)
    blocks = publish(pool, b"a", b"b", b"c")
    assert pool.num_free == 3
    pool.take(1, [])
    assert pool.find([b"a", b"b", b"c"]) == blocks[:2]


def test_a_take_that_does_not_fit_changes_nothing():
    pool = BlockPool(3)
    shared = publish(pool, b"a", b"b")
    assert pool.take(2, shared) is None
    assert (pool.num_free, pool.find([b"a", b"b"])) == (3, shared)


def test_idle_blocks_past_their_limit_are_reused_before_untouched_ones():
    pool = BlockPool(10**9, max_idle=4)
    assert max(block for number in range(100) for block in publish(pool, b"%d" % number)) == 4


def test_hashes_tell_images_apart_from_the_block_where_they_begin():
    def hashes(digest):
        prompt = Prompt([7] * 48, [Image(digest, list(range(20, 30)), {})])
        return Sequence(Request(Submit(1, 0, [prompt], 1, Sampling()), 0, []), 0, {}, 99, b"").hash_blocks(3)

    assert [a == b for a, b in zip(hashes(b"cat"), hashes(b"dog"), strict=True)] == [True, False, False]
