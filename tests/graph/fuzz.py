"""Mutates the stored programs, and checks that each mutant works or gets an error of ours.

Usage: python -m tests.graph.fuzz [--seed N] [--count N] [--run]

It is a process of its own so that it can cap its memory. A fault prints the seed that repeats it.
"""

import argparse
import contextlib
import faulthandler
import random
import resource
import struct
from collections import Counter
from pathlib import Path

import vk_sdpa
from tests.graph import cases
from vk_sdpa import default_device
from vk_sdpa.graph.survey import survey

MEMORY_HEADROOM = 512 << 20
SECONDS_PER_MUTANT = 60  # a hang, not a slow machine
WORDS = [0, 1, 2, 4, 8, 255, 2**16, 2**24, 2**31 - 1, 2**31, 2**32 - 4, 2**32 - 1]


def mutate(original, rng):
    data = bytearray(original)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        # The graph comes first, and tensor data is not worth mutating.
        at = rng.randrange(min(len(data), 3200) - 4)
        match rng.randrange(5):
            case 0:
                data[at] ^= 1 << rng.randrange(8)
            case 1:
                data[at] = rng.randrange(16)
            case 2:
                struct.pack_into("<I", data, at & ~3, rng.choice(WORDS))
            case 3:
                source = rng.randrange(min(len(data), 3200) - 4) & ~3
                data[at & ~3 : (at & ~3) + 4] = data[source : source + 4]
            case 4:
                (word,) = struct.unpack_from("<I", data, at & ~3)
                struct.pack_into("<I", data, at & ~3, (word + rng.randint(-16, 16)) % 2**32)
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.05 else data)


def try_mutant(data, run):
    """Returns how far the mutant got."""
    with contextlib.suppress(vk_sdpa.Error):
        survey(data, default_device())
    outcome = "refused"
    with contextlib.suppress(vk_sdpa.Error):
        program = vk_sdpa.load(data, max_bytes=1 << 20)
        outcome = "loaded"
        if run:
            program.run(*cases.step_inputs(1, 3))
            outcome = "ran"
    return outcome


def cap_memory():
    pages = int(Path("/proc/self/statm").read_text().split()[5])  # data and stack
    limit = pages * resource.getpagesize() + MEMORY_HEADROOM
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--run", action="store_true", help="also run the mutants that load")
    options = parser.parse_args()

    originals = [path.read_bytes() for path in sorted(cases.PROGRAMS.glob("*.pte"))]
    originals += [data[data.index(b"VH00") - 4 :] for data in originals if b"VH00" in data]
    vk_sdpa.default_device()
    cap_memory()
    outcomes = Counter()
    for seed in range(options.seed, options.seed + options.count):
        faulthandler.dump_traceback_later(SECONDS_PER_MUTANT, exit=True)
        rng = random.Random(seed)
        try:
            outcomes[try_mutant(mutate(rng.choice(originals), rng), options.run)] += 1
        except Exception as error:
            error.add_note(f"Repeat with --seed {seed} --count 1")
            raise
    print(*(f"{outcome}={count}" for outcome, count in sorted(outcomes.items())))


if __name__ == "__main__":
    main()
