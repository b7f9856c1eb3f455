"""The tilings that are worth trying in each kernel family, given the params that the user forced."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from matweld.codegen.expr import round_up
from matweld.codegen.instructions.wgmma import MACRO_M
from matweld.fusion.dtypes import SCALE_BLOCK
from matweld.scheduler.ampere.plan import AmperePlan
from matweld.scheduler.params import MACRO_WIDTHS, Macro
from matweld.scheduler.plan.mainloop import macro_depth
from matweld.scheduler.problem import SMALL_M, Problem, Signature
from matweld.scheduler.search.defaults import Choices

# Hopper's warpgroups along M and N, and whether two of them take turns.
ARRANGEMENTS = ((2, 1, False), (1, 1, True), (1, 1, False), (1, 2, False), (3, 1, False), (4, 1, False), (2, 2, False))
WIDEST_FP8_MACRO = 192
AMPERE_TILES = sorted(itertools.product((128, 64, 32, 16), (256, 128, 64)), key=lambda x: (-x[0] * x[1], x[0] + x[1]))
BLACKWELL_WIDTHS = 256, 192, 128, 96, 64, 32, 16


class Tiling(NamedTuple):
    macro: Macro
    cta: tuple[int, int]
    warp: tuple[int, int]
    pingpong: bool = False
    split_k: int = 1
    stream_k: bool = False


def hopper_tilings(problem: Problem, given: Choices) -> Iterator[Tiling]:
    signature = problem.signature
    of_width = {n: Macro("Hopper", MACRO_M, n, macro_depth(signature)) for n in MACRO_WIDTHS}
    macro = Macro.named(given["mma_macro"]).n if "mma_macro" in given else None
    for cta, warp, pingpong in _hopper_shapes(problem, given, macro):
        if macro or not ("cta_tile" in given or "warp_tile" in given):
            # An FP8 macro's partial sums need registers too.
            halves = signature.promotes and warp[1] > WIDEST_FP8_MACRO and warp[1] % 16 == 0
            yield Tiling(of_width[macro or (warp[1] // 2 if halves else warp[1])], cta, warp, pingpong)
            continue
        # With the tile forced, the widest macro may break a rule that the next one keeps.
        for width in [width for width in MACRO_WIDTHS[::-1] if warp[1] % width == 0][:2] or MACRO_WIDTHS[:1]:
            yield Tiling(of_width[width], cta, warp, pingpong)


def _hopper_shapes(
    problem: Problem, given: Choices, macro: int | None
) -> Iterator[tuple[tuple[int, int], tuple[int, int], bool]]:
    cta, warp, pingpong = (given.get(name) for name in ("cta_tile", "warp_tile", "pingpong"))
    if cta and warp:
        either = (False, True) if cta == warp else (False,)
        yield from ((cta[:2], warp[:2], turns) for turns in (either if pingpong is None else [pingpong]))
        return
    signature = problem.signature
    unit = max(SCALE_BLOCK if signature.batch_invariant else 64, *(visitor.block for visitor in signature.visitors))
    head = _head_columns(signature)
    widest = round_up(round_up(problem.n, unit), head)
    # Tiles of 8 columns would write halves of sectors.
    least = 8 if signature.weight_side == 0 or problem.n <= 8 else 16
    useful = [width for width in MACRO_WIDTHS if least <= width <= widest * signature.b_parts]
    useful = [width for width in useful if width % head == 0] or useful
    widths = [macro * count for count in (1, 2, 3, 4)] if macro else useful
    # A warpgroup that promotes FP8 sums leaves the tensor cores to another, and under ping-pong none would take them.
    must_interleave = signature.promotes and problem.tokens > SMALL_M and pingpong is None
    for along_m, along_n, turns in ARRANGEMENTS:
        if pingpong not in (None, turns) or (turns and must_interleave):
            continue
        if cta:
            if cta[0] % (along_m * MACRO_M) == 0 == cta[1] % (along_n * 8) or along_m == along_n == 1:
                yield cta[:2], (cta[0] // along_m, cta[1] // along_n), turns
            continue
        for m, n in [warp[:2]] if warp else itertools.product((64, 128, 256)[: 1 + signature.a_parts], widths):
            if warp or m * n <= 128 * 208:
                yield (m * along_m, n * along_n), (m, n), turns


def _head_columns(signature: Signature) -> int:
    return math.lcm(*(part.epilogue.head or 1 for part in signature.parts or [signature]))


def _in_whole_heads(tiles: Sequence[tuple[int, int]], signature: Signature) -> list[tuple[int, int]]:
    """Narrows each tile to whole heads, or widens it to one."""
    if _head_columns(signature) == 1:
        return list(tiles)
    unit = math.lcm(*(visitor.block for visitor in signature.visitors)) * signature.b_parts
    return list(dict.fromkeys((m, max(unit, n - n % unit)) for m, n in tiles))


def ampere_tilings(signature: Signature, given: Choices) -> Iterator[Tiling]:
    """Each CTA tile comes first with about the right number of warps, in the squarest warp tiles, which read least."""
    macro, warp = Macro("Ampere", 16, 8, macro_depth(signature)), given.get("warp_tile")
    if "cta_tile" in given:
        ctas = [given["cta_tile"][:2]]
    else:
        grids = (2, 4), (4, 2), (2, 2), (1, 4), (2, 1), (1, 2), (1, 1)
        ctas = [(warp[0] * m, warp[1] * n) for m, n in grids] if warp else _in_whole_heads(AMPERE_TILES, signature)
    for m, n in ctas:
        wanted = 8 if m * n >= 128 * 128 else 4
        grids_of_warps = [
            (down, across)
            for down, across in itertools.product((1, 2, 3, 4, 6, 8), repeat=2)
            if m % (16 * down) == 0 == n % (8 * across) and down * across <= AmperePlan.max_groups
        ]
        grids_of_warps.sort(key=lambda x: (abs(x[0] * x[1] - wanted), m // x[0] + n // x[1], x[0]))
        for down, across in [(1, 1)] if warp else grids_of_warps or [(1, 1)]:
            yield Tiling(macro, (m, n), warp[:2] if warp else (m // down, n // across))


def blackwell_tilings(signature: Signature, given: Choices) -> Iterator[Tiling]:
    """Each CTA tile gets the largest macro, and two warpgroups side by side where each gets 32 columns."""
    forced = Macro.named(given["mma_macro"]) if "mma_macro" in given else None
    warp, parts = given.get("warp_tile"), signature.a_parts
    if "cta_tile" in given:
        ctas = [given["cta_tile"][:2]]
    elif warp:
        ctas = [(warp[0], warp[1] * 2), warp[:2], (warp[0], math.lcm(warp[1], forced.n if forced else 1))]
    elif forced:
        ctas = [(forced.m * parts, n) for n in dict.fromkeys(math.lcm(forced.n, unit) for unit in (8, 16, 128, 256))]
    else:
        tiles = itertools.product((128 * parts, 64 * parts), BLACKWELL_WIDTHS)
        ctas = _in_whole_heads(sorted(tiles, key=lambda x: (-math.prod(x), -x[0])), signature)
    for m, n in ctas:
        width = next((width for width in MACRO_WIDTHS[::-1] if n % width == 0), 8)
        height = 64 if (warp[0] if warp else m) % (128 * parts) else 128
        macro = forced or Macro("Blackwell", height, width, macro_depth(signature))
        for across in (2, 1) if n >= 64 and not warp else (1,):
            yield Tiling(macro, (m, n), warp[:2] if warp else (m, n // across))
