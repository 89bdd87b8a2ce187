"""Seeded cases and damage. `make fuzz` sets FUZZ_SEED and FUZZ_SCALE, for a longer search."""

import os
import random

SEED, SCALE = os.environ.get("FUZZ_SEED", "0"), int(os.environ.get("FUZZ_SCALE", 1))
EDGES = [0, 1, 2, 8, 9, 255, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**63 - 1, 2**64 - 1]
JSON_VALUES = [
    *(None, True, -1, 0, 1, 7, 100, 2**31, 2**63, 10**30, 0.5, "", "a", "\0", "é"),
    *([], {}, [-1], [2**40], [[]], ["a"], {"a": 1}),
]


def fuzz(check, count, name=""):
    """Calls `check` with a random generator for each case."""
    for number in range(count * SCALE):
        try:
            check(random.Random(f"{SEED} {name} {number}"))
        except Exception as error:
            error.add_note(f"case {number} with FUZZ_SEED={SEED}")
            raise


def spliced(chance, whole, pieces):
    """Text or bytes with a few stretches dropped, repeated or replaced by `pieces`."""
    for _ in range(chance.randint(1, 4)):
        start, other = chance.choices(range(len(whole) + 1), k=2)
        piece = chance.choice([whole[:0], whole[other : other + 30], *chance.choices(pieces, k=3)])
        end = start + chance.choice([0, 1, len(piece), chance.randrange(30)])
        whole = whole[:start] + piece + whole[end:]
    return whole


def damaged(chance, data):
    """Most of the damage is near the start, where a file says how to read the rest."""
    if chance.random() < 0.15:
        return data[: chance.randrange(len(data))]
    numbers = [edge.to_bytes(8, "little")[:size] for edge in EDGES for size in (1, 4, 8)]
    if chance.random() < 0.3:
        return spliced(chance, data, numbers)
    at, number = int(len(data) ** chance.random()) - 1, chance.choice(numbers)
    return data[:at] + number + data[at + len(number) :]
