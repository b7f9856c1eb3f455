"""MatmulParams: every choice that shapes a kernel."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

from matweld.fusion.errors import ScheduleError

MACRO_WIDTHS = range(8, 257, 8)
SWIZZLES = (32, 64, 128)
DIRECT_STORE = {"smem_epilogue": False, "stmatrix": False, "epilogue_swizzle": 0, "smem_inputs": False}
DIRECT_STORE |= {"pipelined_inputs": False}
MAX_COUNT = 1 << 12


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 < value <= MAX_COUNT


def _is_macro(value: Any) -> bool:
    wide = isinstance(value, str) and re.fullmatch(
        "(?:Hopper_64|Blackwell_64|Blackwell_128)_([1-9][0-9]{0,2})_(8|16|32)", value
    )
    return int(wide[1]) in MACRO_WIDTHS if wide else value in [f"Ampere_16_8_{k}" for k in (8, 16, 32, 64)]


def _is_swizzle(value: Any) -> bool:
    return type(value) is int and value in SWIZZLES


def _tuple_of(length: int, check: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, tuple) and len(value) == length and all(map(check, value))


def _param(doc: str, check: Callable[[Any], bool], legal: str, needs: str | None = None) -> Any:
    """`needs` is a feature of the target, without which the param can only be False."""
    return field(default=None, metadata={"doc": doc, "check": check, "legal": legal, "needs": needs})


def _switch(doc: str, needs: str | None = None) -> Any:
    return _param(doc, lambda value: isinstance(value, bool), "True or False", needs)


def _count(doc: str) -> Any:
    return _param(doc, _is_count, f"an integer from 1 to {MAX_COUNT}")


def _tile(doc: str) -> Any:
    return _param(doc, _tuple_of(3, _is_count), f"three integers (m, n, k) from 1 to {MAX_COUNT}")


@dataclass(frozen=True, kw_only=True, repr=False)
class MatmulParams:
    """The heuristic fills each field that is left as None. docs/scheduling.md gives the rules."""

    mma_macro: str | None = _param(
        "The MMA instruction, which selects the kernel's family.",
        _is_macro,
        "Hopper_64_N_K, Blackwell_64_N_K, Blackwell_128_N_K or Ampere_16_8_K, with N from 8 to 256 in steps of 8, and"
        " K of 16, or 8 for TF32, 32 for FP8 and 64 for NVFP4",
    )
    cta_tile: tuple[int, int, int] | None = _tile("What one CTA computes, and the K of one stage.")
    warp_tile: tuple[int, int, int] | None = _tile("What one warpgroup computes, or under mma.sync one warp.")
    stages: int | None = _param("The number of pipeline stages.", _is_count, "an integer from 2 to 32")
    operand_swizzle: tuple[int, int] | None = _param(
        "The swizzle of a stage in bytes, for A and for B.", _tuple_of(2, _is_swizzle), "a pair out of 32, 64 and 128"
    )
    warp_specialized: bool | None = _switch("A producer warp issues the loads, by TMA.", needs="tma")
    pingpong: bool | None = _switch("Ping-pong: two warpgroups each own a tile and take turns on the tensor cores.")
    persistent: bool | None = _switch("A persistent kernel: one CTA on each SM loops over the tiles.")
    dynamic_tiles: bool | None = _switch(
        "Persistent CTAs take their tiles from a counter, not in a fixed order.", "tma"
    )
    cluster: tuple[int, int] | None = _param(
        "CTAs along M and N that share their loads by multicast.", _tuple_of(2, _is_count), "two integers (m, n)"
    )
    tile_group: int | None = _count("Grouped rasterization: the rows of tiles that sweep along N together.")
    dependent_launch: bool | None = _switch(
        "Programmatic dependent launch: the set-up overlaps the end of the previous kernel.", needs="dependent_launch"
    )
    smem_epilogue: bool | None = _switch("Outputs leave through shared memory, not straight from registers.")
    stmatrix: Literal["x4", "x2", False] | None = _param(
        "How 16-bit outputs are written to shared memory.",
        lambda value: value is False or value in ("x4", "x2"),
        '"x4", "x2" or False',
        needs="stmatrix",
    )
    epilogue_swizzle: int | None = _param(
        "The staging buffers' swizzle in bytes.",
        lambda value: type(value) is int and value in (0, *SWIZZLES),
        "0, 32, 64 or 128",
    )
    smem_inputs: bool | None = _switch("Whole-tensor epilogue inputs arrive by TMA during the main loop.", needs="tma")
    pipelined_inputs: bool | None = _switch(
        "Those inputs pass through the pipeline's stages, and need no buffers of their own.", needs="tma"
    )
    evict_outputs: bool | None = _switch("What TMA stores is the first to leave L2.", needs="tma")
    evict_weights: bool | None = _switch("What TMA loads of B is the first to leave L2.", needs="tma")
    split_k: int | None = _param(
        "Split-K: the CTAs of a cluster that divide K, and add up through shared memory.",
        _is_count,
        "an integer from 1 to 8",
    )
    stream_k: bool | None = _switch("Stream-K: CTAs share the K of the last wave's tiles, through global memory.")
    swap_ab: bool | None = _switch("B lies along the MMA's M, so the kernel computes the transposed product.")
    fuse_prologue: bool | None = _switch("A prologue runs inside the main loop, not in a kernel before it.")

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            if isinstance(value, list):
                value = tuple(value)
                object.__setattr__(self, name, value)
            rule = FIELDS[name].metadata
            if not rule["check"](value):
                raise ScheduleError(f"{name} must be {rule['legal']}, not {value!r}")

    def given(self) -> dict[str, Any]:
        """The fields that are not None."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def __repr__(self) -> str:
        return f"MatmulParams({', '.join(f'{name}={value!r}' for name, value in self.given().items())})"


FIELDS = {entry.name: entry for entry in fields(MatmulParams)}
NEEDS = {name: entry.metadata["needs"] for name, entry in FIELDS.items() if entry.metadata["needs"]}


class Macro(NamedTuple):
    family: str
    m: int
    n: int
    k: int

    @staticmethod
    def named(name: str) -> "Macro":
        family, *sizes = name.split("_")
        return Macro(family, *map(int, sizes))

    def __str__(self) -> str:
        return "_".join(map(str, self))
