"""Runs drawn fusions against float64, with guard bytes around their tensors, on a GPU or in the simulator.

python tests/fuzz.py --count 3000
python tests/fuzz.py --first 1234 --count 1     # one case again, by its seed
"""

import argparse
import functools
import multiprocessing
import os
import sys
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "support"))  # ahead of the folder of a script that imports this one

import torch
from drawn_fusions import KINDS, Draw
from guards import GUARD, Guards

from matweld import SimulationError
from matweld.accuracy import Accuracy
from matweld.program import observed
from matweld.runtime.steps import GemmStep, KernelStep

CASE_SECONDS = 300  # without any result for so long, a kernel is taken to hang
NEAR_MISS, ONE_ROUNDING = 2, 2**-8  # times the accuracy rule's bound, or an error of its own
TRIALS = 4  # a fault misses the rule on all values, and chance on few
FEATURES = "stream_k", "pingpong", "dynamic_tiles", "swap_ab"


def reached(program):
    """Words for the kinds of kernels in a program, so that a run can say what it covered."""
    for step in (step for step in program._steps if isinstance(step, KernelStep)):
        yield from ["in place"] * bool(step.in_place)
        if not isinstance(step, GemmStep):
            yield step.kernel.name.split("_")[1]
            continue
        plan = step.kernel._plan
        yield plan.macro.family + " with cp.async" * (not plan.uses_tma)
        yield from (name for name in FEATURES if plan.choices[name])
        signature = plan.signature
        has = {
            "split_k": plan.split_k > 1,
            "cluster": plan.multicast_ctas > 1,
            "grouped": signature.ragged,
            "gather": signature.gathered_side is not None,
            "dual": signature.weight_count > 1,
            "prologue": signature.prologue,
            "FP8": signature.promotes,
            "heads": signature.epilogue.head,
            "shared launch": signature.parts,
        }
        yield from (word for word, holds in has.items() if holds)


def is_near_miss(error):
    """The rule compares with eager's error, which for a scalar or a gradient of low rank may be small by chance."""
    match error:
        case AssertionError(args=[(_, Accuracy() as verdict)]):
            return verdict.error < max(NEAR_MISS * verdict.bound, ONE_ROUNDING)
    return False


def attempt(options, seed, trial=0):
    """The seed, its kind, what it reached, and None or the report of its failure."""
    kinds = [kind for kind in KINDS if not options.only or kind.__name__ in options.only]
    kind, words, draw = kinds[seed % len(kinds)], set(), None
    guards = Guards(0 if options.no_guards else GUARD)
    try:
        draw = Draw(seed, options.device, guards, options.small or options.device == "cpu", trial)
        watching = observed(lambda program, *_: words.update(reached(program)))
        with warnings.catch_warnings(action="ignore"), watching, guards.on(options.device):
            kind(draw)
    except Exception as error:
        if isinstance(error, SimulationError) and "too much for the simulator" in str(error):
            return seed, "too large to simulate", set(), None
        if is_near_miss(error) and trial + 1 < TRIALS:
            *_, failure = attempt(options, seed, trial + 1)
            return seed, f"{kind.__name__} (near miss, run again on other values)", words, failure
        story = "; ".join(map(str, draw.story if draw else ()))
        return seed, kind.__name__, words, f"Seed {seed}, {kind.__name__}: {story}\n{traceback.format_exc(-3)}"
    return seed, kind.__name__, words, None


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--only", nargs="+", choices=sorted({kind.__name__ for kind in KINDS}))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.device_count() else "cpu")
    parser.add_argument("--processes", type=int, default=max(1, os.cpu_count() - 1))
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after so long")
    parser.add_argument("--small", action="store_true", help="take the simulator's sizes on a GPU too")
    parser.add_argument("--no-guards", action="store_true", help="compute-sanitizer takes them for valid memory")
    options, began = parser.parse_args(arguments), time.monotonic()
    kinds, covered, failures = Counter(), Counter(), 0
    torch.set_num_threads(1)
    with multiprocessing.get_context("fork").Pool(options.processes) as pool:
        waiting = list(range(options.first, options.first + options.count))
        results = pool.imap_unordered(functools.partial(attempt, options), tuple(waiting))
        while waiting and time.monotonic() - began < options.seconds:
            try:
                seed, kind, words, failure = results.next(CASE_SECONDS)
            except multiprocessing.TimeoutError:
                sys.exit(f"A case hangs, or its process died. Its seed is one of {waiting[: options.processes]}.")
            waiting.remove(seed)
            kinds[kind] += 1
            covered.update(words)
            if failure:
                print(failure, flush=True)
                failures += 1
    for title, counts in ("Cases", kinds), ("Cases that compiled a kernel with", covered):
        print(f"{title}: {', '.join(f'{name} {count}' for name, count in sorted(counts.items()))}.")
    print(f"{failures} of {kinds.total()} failed on {options.device}, in {time.monotonic() - began:.0f} s.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
