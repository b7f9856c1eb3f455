"""The visitor that loads a table: an input that repeats for every head, or that is read through a map of columns."""

import functools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from matweld.codegen.expr import Expr, ceil_div, lift
from matweld.codegen.instructions import memory
from matweld.codegen.instructions.mma import FRAGMENT_ROW
from matweld.codegen.primitives import choose, minimum, shuffle_word
from matweld.scheduler.arguments import Access
from matweld.scheduler.epilogue.visitor import Visitor
from matweld.scheduler.memory.elements import element
from matweld.scheduler.memory.fragments import Fragment, Slab
from matweld.scheduler.memory.lookup import lookup, lookup_by_lane
from matweld.scheduler.work import WorkTile

if TYPE_CHECKING:
    from matweld.scheduler.plan.kernel import Plan

WIDEST_LOAD = 4  # words, where a lane loads more than its own and trades the others
SPARE_REGISTERS = 40  # that a thread needs beside its accumulators and its tables
# In units of an ordinary load in an epilogue. The cost model hides most of a ping-pong epilogue, but ping-pong was
# measured to hide none of these loads, so there they count more.
LOAD, PINGPONG_LOAD, TRADE = 0.5, 1.5, 0.03


class Unit(NamedTuple):
    """What a thread loads at once from one row: an element, or a pair of neighbours."""

    head: int  # in the warp tile, or 0 if the tensor is the same for all heads
    columns: tuple[int, ...]  # where it starts in the tensor, for each of the four lanes of a row


@dataclass(frozen=True)
class Loads:
    """A thread's loads for one row of a warp tile. The thread's columns count 2 in each 8."""

    units: tuple[Unit, ...]
    unit_of: tuple[int, ...]  # for each of the thread's columns
    place_in_unit: tuple[int, int]  # for the two columns of a pair
    unit_bytes: int
    together: int  # units that one instruction loads for the four lanes, which then trade them

    @property
    def unit_words(self) -> int:
        return ceil_div(self.unit_bytes, 4)

    @property
    def words(self) -> int:
        return len(self.units) * self.unit_words


@functools.lru_cache(maxsize=256)
def loads_of(columns: tuple[int, ...], access: Access, per_head: bool, width: int, slab: int) -> Loads:
    """With the columns of a `slab`, every slab has loads of its own. With 0, nothing is loaded twice."""
    head, size = len(columns), access.dtype.itemsize
    own = [Unit(c // head * per_head, columns[c % head :: 2][:4]) for c in range(width) if c % 8 < 2]
    pairs = [Unit(unit.head, tuple(x - x % 2 for x in unit.columns)) for unit in own]
    places = {(i % 2, x % 2) for i, unit in enumerate(own) for x in unit.columns}
    takes_pairs = access.pairs and pairs[::2] == pairs[1::2] and len(places) == 2
    # Where both columns take one element, a Float's neighbour would only fill a register.
    takes_pairs &= own[::2] != own[1::2]
    wanted = pairs if takes_pairs else own
    if slab:
        each = 2 if wanted[::2] == wanted[1::2] else 1
        units, unit_of = wanted[::each], [i // each for i in range(len(wanted))]
    else:
        units = list(dict.fromkeys(wanted))
        unit_of = [units.index(unit) for unit in wanted]
    unit_bytes = size * (1 + takes_pairs)
    together = math.gcd(WIDEST_LOAD, len(units) * (slab or width) // width)
    while together > 1 and not (access.whole_units and unit_bytes == 4 and _are_runs(units, together, 4 // size)):
        together //= 2
    first, second = (dict(places)[i] * takes_pairs for i in range(2))
    return Loads(tuple(units), tuple(unit_of), (first, second), unit_bytes, together)


def _are_runs(units: list[Unit], count: int, step: int) -> bool:
    """Whether each `count` of the units are one aligned run of words, whose elements are `step` columns each."""
    for first in range(0, len(units), count):
        head, (start, *_) = units[first]
        found = [(unit.head, column) for unit in units[first : first + count] for column in unit.columns]
        if start % (4 * step) or found != [(head, start + i * step) for i in range(4 * count)]:
            return False
    return True


def _room(plan: "Plan") -> int:
    """The registers that the epilogue has for tables. Of accumulators in tensor memory it holds a head's."""
    return plan.registers - min(plan.held_registers, plan.accumulators) - SPARE_REGISTERS


def _kept_words(plan: "Plan") -> int:
    """It is 0 if the tables do not fit."""
    return words if (words := plan.wanted_registers) <= _room(plan) else 0


def _is_tight(plan: "Plan") -> bool:
    """Whether there are further heads, and no room to keep the tables for them as floats."""
    return plan.warp_columns > plan.span_columns and _room(plan) < 2 * _kept_words(plan) + SPARE_REGISTERS // 2


@dataclass(unsafe_hash=True)
class TableLoad(Visitor):
    """Column `c` of a head takes the tensor's column `columns[c]`.

    If there are enough registers, a thread keeps its part of a strip's rows for all heads of the warp tile, as the raw
    words that it loaded. Otherwise it loads them slab by slab. Loads during the main loop would be slower, since they
    hold up the warp's MMAs.
    """

    columns: tuple[int, ...]
    per_head: bool  # whether the tensor differs between heads

    issue_slots = 1
    is_traded = False  # whether the lanes have traded the words that were fetched last

    def loads(self, plan: "Plan", slab: int) -> Loads:
        return loads_of(self.columns, self.arguments[0].access, self.per_head, plan.warp_columns, slab)

    def _chosen(self, plan: "Plan") -> Loads:
        return self.loads(plan, 0 if _kept_words(plan) else plan.slab_columns)

    def wanted_registers(self, plan: "Plan") -> int:
        return 2 * self.loads(plan, 0).words

    def registers(self, plan: "Plan") -> int:
        words = 2 * self._chosen(plan).words
        return words if _kept_words(plan) else words * plan.slab_columns // plan.warp_columns

    def global_accesses(self, plan: "Plan") -> float:
        loads = self._chosen(plan)
        each = (PINGPONG_LOAD if plan.pingpong else LOAD) / loads.together + TRADE * (loads.together.bit_length() - 1)
        return len(loads.units) * each / (plan.warp_columns / 4)

    def before_main_loop(self, part: WorkTile) -> None:
        self.tensor, self.part = self.in_memory, part
        self.own, self.is_kept = self._chosen(self.plan), bool(_kept_words(self.plan))

    def before_strip(self, strip: Expr) -> None:
        if self.is_kept:
            self._fetch(self.part.m + self.plan.strip_row(strip), lift(0), len(self.own.units))

    def before_load(self, slab: Slab) -> None:
        if not self.is_kept:
            count = len(self.own.units) * self.plan.slab_columns // self.plan.warp_columns
            self._fetch(slab.m, slab.first_column // self.plan.slab_columns * count, count)

    def load(self, slab: Slab) -> Fragment:
        """A trade waits for the loads, so it comes only when those of all tables are on their way."""
        own, unit_of, first = self.own, self.own.unit_of, slab.first_column // 8
        if not self.is_kept:
            unit_of, first = unit_of[: self.plan.slab_columns // 4], lift(0)
        if not self.is_traded and own.together > 1:
            with self.code.when(first.equals(0)):
                self._trade()
        self.is_traded = True
        code, words, dtype = self.code, self.words, self.tensor.dtype
        values = code.registers(f"{self.name}_values", "float", self.plan.slab_columns // 2)
        zero = lift(0)
        if self.is_kept and dtype.itemsize < 4 and _is_tight(self.plan):
            remark = "otherwise the compiler would keep the floats for the next head, and spill"
            zero = code.let("zero", (slab.m_end >> 31) * (slab.first_column // self.plan.span_columns), remark)
        with code.unrolled("pair", values.size // 2) as pair:
            for odd, place in enumerate(own.place_in_unit):
                unit = lookup(unit_of[odd::2], first + pair // 2)
                word = words[pair % 2 * (words.size // 2) + unit * own.unit_words + place * dtype.itemsize // 4]
                code.assign(values[pair * 2 + odd], element(dtype, word ^ zero, place))
        return values.__getitem__

    def may_reload(self, output: Access) -> bool:
        """A table has all of an output's elements only if there is one head, and sequences that form no matrix."""
        own = self.arguments[0].access
        is_alike = own.has_sequences and output.has_sequences and (own.dtype, own.batch) == (output.dtype, output.batch)
        return is_alike and not self.is_kept

    def _fetch(self, first_row: Expr, first_unit: Expr, units: int) -> None:
        """Loads so many units of both of a thread's rows. Rows and heads past the edge repeat the last."""
        code, lane, own, tensor, part = self.code, self.context.lane, self.own, self.tensor, self.part
        self.words = words = code.registers(f"{self.name}_words", "u32", 2 * units * own.unit_words)
        self.is_traded, count, step = False, own.together, 4 // tensor.dtype.itemsize
        starts = [unit.columns for unit in own.units[::count]]
        if count > 1:  # a lane loads `count` neighbouring words of one unit
            starts = [tuple(x[0] + (q % count * 4 + q // count * count) * step for q in range(4)) for x in starts]
        with code.unrolled("half", 2) as half:
            row = code.let("row", minimum(first_row + FRAGMENT_ROW(lane, half * 2), part.m_end - 1))
            line = code.let("line", tensor.of_head(row, lift(0), part.batch))
            with code.unrolled("i", units // count) as i:
                number, address = first_unit // count + i, line
                if self.per_head:
                    heads = lookup([unit.head for unit in own.units[::count]], number)
                    head = minimum(part.n + heads * len(self.columns), part.n_end - 1) // len(self.columns)
                    address = tensor.of_head(row, head, part.batch)
                for columns in lookup_by_lane(starts, number, lane):  # the second becomes the load's offset
                    address += tensor.distance(0, columns)
                at = half * (words.size // 2) + i * (count * own.unit_words)
                code.emit(memory.load("global", 8 * own.unit_bytes * count)(words[at], address))

    def _trade(self) -> None:
        """Transposes each square of words between the lanes of a row."""
        code, lane, words = self.code, self.context.lane, self.words
        for distance in (1, 2)[: self.own.together.bit_length() - 1]:
            code.comment(f"Lanes trade words of {self.name}, until each has those of its own columns.")
            with code.unrolled("i", words.size // 2) as i:
                at = i // distance * (2 * distance) + i % distance
                low, high, is_upper = words[at], words[at + distance], (lane & distance) > 0
                received = code.let("received", shuffle_word(choose(is_upper, low, high), lane ^ distance))
                code.assign(low, choose(is_upper, received, low))
                code.assign(high, choose(is_upper, high, received))
