"""Which idle sequences should leave a pool in which they slow attention down.

Without row lists, attention scans every cell up to the highest in use. Clearing a sequence gains
something only if that lowers the highest, and costs a reload if its conversation goes on.
"""

from slotwise.cache.pool import KvPool, KvSequence

TURN = 60  # seconds, for which an idle sequence is taken to be waiting for its turn
LONG_PROMPT = 4096  # tokens, which would lose more by scanning a cell than its reload takes
_WORTHWHILE = 0.75  # of the scan may remain at most


def in_the_way(pool: KvPool, now: float) -> list[KvSequence]:
    """Those that are not waiting for their turn, and those that a reload would put much lower."""
    running = [seq for seq in pool.sequences if seq.locked]
    idle = [seq for seq in pool.idle() if seq.n_computed]
    to_place = sum(len(seq.tokens) - seq.n_computed for seq in running)
    to_compute = sum(len(seq.tokens) - max(seq.n_computed, seq.n_matched) for seq in running)
    waiting = [seq for seq in idle if now - seq.last_used < TURN and to_compute < LONG_PROMPT]

    scan = max([pool.used + to_place, *(seq.reach for seq in pool.sequences)])
    needed = pool.cells_of([*running, *waiting]) + to_place
    shortest = max([needed, *(seq.reach for seq in running)])
    if shortest > _WORTHWHILE * scan:
        return []
    return [seq for seq in idle if seq not in waiting or _WORTHWHILE * seq.reach >= shortest]
