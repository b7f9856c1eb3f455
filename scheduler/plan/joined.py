"""The plans of the parts of one launch. They share the pipeline, and take turns in one staging buffer.

Each warp has a stretch of that buffer to itself, whatever the part, so a change of parts needs no barrier among warps.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from matweld.codegen.expr import round_up
from matweld.scheduler.joined import prefix_of
from matweld.scheduler.legality import BrokenRule
from matweld.scheduler.memory.tiles import MBARRIER_BYTES, Reservation
from matweld.scheduler.params import DIRECT_STORE
from matweld.scheduler.problem import Signature

if TYPE_CHECKING:
    from matweld.scheduler.plan.kernel import Plan


def plan_parts(whole: "Plan") -> list["Plan"]:
    """The plans have equal stages, and leave room for what each other's visitors reserve."""
    signatures, given = whole.signature.parts, whole.choices["stages"]
    choices = {x: _own_choices(whole, x) for x in signatures}
    if any(whole.choices[name] and not any(own[name] for own in choices.values()) for name in DIRECT_STORE):
        choices[signatures[0]] = whole.choices  # no part has a use for that param, and this one says why
    plans = {x: type(whole)(x, own, whole.target) for x, own in choices.items()}
    parts = [plans[x] for x in signatures]
    if any((part.tiles, part.scale_stride) != (whole.tiles, whole.scale_stride) for part in parts):
        raise BrokenRule("the parts of one launch must have the same stages")
    reserved = _bytes([*whole.tile_scheduler.shared_memory(whole), *own_reservations(parts)])
    for plan in plans.values():
        plan.is_part = True
        if others := max(0, reserved - _bytes([*plan.tile_scheduler.shared_memory(plan), *own_reservations([plan])])):
            plan.resize(given, others)
    stages = min(part.stages for part in parts)
    for plan in plans.values():
        if plan.stages != stages:
            plan.resize(stages, plan.bytes_of_others)
    return parts


def _own_choices(whole: "Plan", signature: Signature) -> Mapping[str, Any]:
    """A part leaves out the ways of staging for which it has no tensor."""
    choices = whole.choices
    outputs, inputs = whole.stageable(signature)
    if not choices["smem_epilogue"]:
        return choices
    if not outputs and not inputs:
        return choices | DIRECT_STORE
    has_halves = any(x.dtype.itemsize == 2 for x in outputs or inputs)
    own = {"smem_inputs": bool(inputs), "pipelined_inputs": bool(inputs) and choices["pipelined_inputs"]}
    return choices | own | {"stmatrix": has_halves and choices["stmatrix"]}


def _bytes(reservations: list[Reservation]) -> int:
    return sum(x.size for x in reservations if x.alignment > MBARRIER_BYTES)


def own_reservations(parts: list["Plan"]) -> list[Reservation]:
    """What each part has to itself, under its own names."""
    return [
        x._replace(name=prefix_of(number) + x.name)
        for number, part in enumerate(parts)
        for x in (*part.input_barriers(), *part.visitors_memory())
    ]


def overlay(whole: "Plan", part: "Plan") -> dict[str, tuple[int, int]]:
    """See `Plan.overlay`. The part's buffers follow each other within each warp's stretch."""
    found, offset = {}, 0
    for buffer in part.staging_buffers():
        found[buffer.name] = offset, warp_staging_bytes(whole) - buffer.size // part.warps
        offset += _share(whole, buffer)
    return found


def warp_staging_bytes(whole: "Plan") -> int:
    return max(sum(_share(whole, buffer) for buffer in part.staging_buffers()) for part in whole.parts)


def _share(plan: "Plan", buffer: Reservation) -> int:
    """A warp's bytes of a buffer, in whole repeats of the swizzle. Those have 8 lines, of at least 32 bytes."""
    return round_up(buffer.size // plan.warps, 8 * max(32, plan.choices["epilogue_swizzle"]))
