"""Tile schedulers: which output tiles and which steps of K a CTA computes, and in which order."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from matweld.codegen.expr import BLOCK, GRID, Expr, ExprLike, Registers, Var, ceil_div, lift, named
from matweld.codegen.launch import CountersParam
from matweld.codegen.primitives import choose, minimum
from matweld.scheduler.context import ALWAYS, Context, KernelPart
from matweld.scheduler.mainloop.tile_grid import TileGrid
from matweld.scheduler.mainloop.tile_queue import Reader, TileQueue
from matweld.scheduler.memory.indices import unravel
from matweld.scheduler.memory.tiles import Reservation
from matweld.scheduler.work import KRange, WorkTile

if TYPE_CHECKING:
    from matweld.scheduler.plan.kernel import Plan
    from matweld.scheduler.plan.mainloop import MainLoopPlan

TILE_SCHEDULERS: list[type["TileScheduler"]] = []  # each subclass, the latest first


def tile_scheduler_for(plan: "MainLoopPlan") -> type["TileScheduler"]:
    return next((kind for kind in TILE_SCHEDULERS if kind.applies(plan)), TileScheduler)


class TileScheduler(KernelPart):
    """This base class is data-parallel: a cluster computes one tile over all of K, or under ping-pong two.

    A subclass takes the kernels for which it `applies`, ahead of the classes that were defined before it.
    In a launch of several GEMMs, the tiles of each part are numbered on from those of the part before.
    """

    loops_over_tiles: ClassVar[bool] = False
    has_empty_ranges: ClassVar[bool] = False  # whether a work tile may have no step of K
    splits_k: ClassVar[bool] = False  # whether it has a `fixup`, in which the partial accumulators of CTAs meet
    shares_tiles: ClassVar[bool] = False  # whether a warp learns only after the main loop if it runs the epilogue
    reads_bounds: ClassVar[bool] = False  # from global memory, which the previous kernel may write

    def __init_subclass__(cls) -> None:
        if "applies" in vars(cls):
            TILE_SCHEDULERS.insert(0, cls)

    # What it declares to the plan

    @staticmethod
    def applies(plan: "MainLoopPlan") -> bool:
        """The plan has only its signature and its params so far."""
        raise NotImplementedError

    @staticmethod
    def check(plan: "Plan") -> None:
        """Raises BrokenRule for params that it cannot serve."""

    @staticmethod
    def shared_memory(plan: "Plan") -> list[Reservation]:
        return []

    # The work that it hands out

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        code, plan = self.code, self.plan
        self._is_explained = False
        self.grids = [TileGrid(part, has_k=part is context.parts[0]) for part in context.parts]
        self.depths = self.grids[0].depths
        self.ctas = self.clusters(sum(map(self.most_tiles, self.grids), lift(0))) * plan.cluster
        self.tile_count = sum((grid.count for grid in self.grids), lift(0))
        self.k_ranges = tuple(self.k_range(k, "" if k.name == "K" else f"{k.name.lower()}_") for k in self.depths)
        self.steps = code.let("steps", sum((k_range.steps for k_range in self.k_ranges), lift(0)))
        self.own, self.stride = BLOCK // plan.cluster, GRID // plan.cluster  # a cluster's first number, and the step
        if count := self.counter_count():
            self.counters = code.param(CountersParam(Var("counters", "char*"), lift(4 * count))).var
        self.queue = TileQueue(context, self.counters, self.own, self.stride) if plan.has_tile_queue else None

    def counter_count(self) -> int:
        """The counters in global memory that the launch needs. The first is that of the tile queue."""
        return int(self.plan.has_tile_queue)

    def most_tiles(self, grid: TileGrid) -> Expr:
        """The tiles of a GEMM, or a bound on them, as the host finds it."""
        rows, columns = grid.shape_on_host
        return math.prod(grid.batch_sizes, start=rows * columns)

    def prepare(self) -> None:
        """Runs in each warp role, before it asks for work."""

    def clusters(self, tiles: Expr) -> Expr:
        """How many clusters to launch for this many tiles."""
        return ceil_div(tiles, 2 if self.plan.pingpong else 1)

    def k_range(self, k: Var, prefix: str) -> KRange:
        """This CTA's steps of a product whose K is `k`. The names of its variables begin with `prefix`."""
        return KRange(lift(0), self.code.let(f"{prefix}steps", ceil_div(k, self.plan.tile_k)), k)

    @contextmanager
    def work_tiles(self, reader: Reader = "warp", first_turn: ExprLike = 0, turns: int = 1) -> Iterator[WorkTile]:
        """Loops over this CTA's tiles, from number `first_turn`, taking every `turns`-th."""
        with self.turns("tile", self.tile_count, reader, first_turn, turns) as index:
            yield self.tile_at(index)

    def turns(
        self, name: str, count: Expr, reader: Reader, first_turn: ExprLike, turns: int
    ) -> AbstractContextManager[Expr]:
        """Loops over this CTA's share of the numbers below `count`."""
        if self.queue:
            return self.queue.items(name, count, reader, first_turn, turns)
        if not self.plan.has_tile_loop:
            return nullcontext(self.code.let(name, self.own))
        return self.code.loop(name, count, self.own + self.stride * first_turn, self.stride * turns)

    def following(self, tile: WorkTile) -> Expr:
        """The number of this CTA's next work tile. Only ping-pong asks, once for each tile."""
        return self.queue.take() if self.queue else tile.index + self.stride

    def steps_at(self, number: Expr) -> Expr:
        """The steps of the work tile with this number, which under ping-pong the other warpgroup takes."""
        return self.steps

    def by_part(self, tile: WorkTile) -> Iterator[tuple[int, WorkTile]]:
        """Yields each part's number and the tile as one of its own, inside the branch for that part's tiles."""
        if not self.plan.parts:
            yield 0, tile
            return
        code, first, number = self.code, lift(0), self._number
        for part, grid in enumerate(self.grids):
            end = first + grid.count
            is_own = (number + 1 > first if part else ALWAYS) & (ALWAYS if grid is self.grids[-1] else number < end)
            code.comment(f"The tiles of part {part}.")
            with code.when(code.let(f"is_in_part{part}", is_own, counted_as=number < grid.count)):
                yield part, self._placed(tile, grid, code.let("own_tile", number - first))
            first = end

    def tile_at(self, number: Expr) -> WorkTile:
        """In a launch of several GEMMs, it is `by_part` that finds where the tile lies."""
        self._number, zero = number, lift(0)
        tile = WorkTile(zero, zero, (), zero, zero, self.k_ranges, self.steps, number, ALWAYS)
        return tile if self.plan.parts else self._placed(tile, self.grids[0], number)

    def _placed(self, tile: WorkTile, grid: TileGrid, index: Expr) -> WorkTile:
        """Gives a work tile the place of the grid's tile with this index."""
        code = self.code
        batch: tuple[Expr, ...] = ()
        if grid.batch_sizes:
            matrix = code.let("matrix", index // (grid.rows * grid.columns))
            batch = unravel(code, matrix, grid.batch_sizes)
            index = code.let("in_matrix", index - matrix * grid.rows * grid.columns)
        row, column = self.rasterize(index, grid.rows, grid.columns)
        m, n = grid.origin(row * grid.extent(0), column * grid.extent(1))
        return replace(tile, m=m, n=n, batch=batch, m_end=grid.m, n_end=grid.n)

    def rasterize(self, index: Expr, rows: Expr, columns: Expr) -> tuple[Expr, Expr]:
        """Where tile number `index` of a matrix lies in its grid of `rows` by `columns` tiles."""
        code, size = self.code, self.plan.tile_group
        each = named("TILE_GROUP", size, "rows of tiles that sweep along N together")
        if not self._is_explained:
            groups = f"groups of {size} tile rows" if size > 1 else "rows of tiles"
            code.comment(f"Rasterization: {groups} sweep along N and back, so that neighbours share L2.")
            self._is_explained = True
        group = code.let("tile_group", index // columns // each)  # the product of the divisors may overflow
        within = code.let("within", index - group * each * columns)
        height = code.let("height", minimum(rows - group * each, each) if size > 1 else 1)
        column = code.let("across", within // height)
        return group * each + within % height, choose((group % 2).equals(0), column, columns - 1 - column)

    # How partial accumulators meet, in a scheduler that splits K

    def initialise(self) -> None:
        """Runs in the one thread that initialises the kernel's mbarriers."""
        if self.queue:
            self.queue.pipeline.initialise()

    def enter(self) -> Expr:
        """Runs where a consumer warp begins. The result says whether that warp runs the epilogue."""
        return ALWAYS

    @contextmanager
    def fixup(self, accumulators: Registers) -> Iterator[None]:
        """Surrounds the epilogue, which finds the accumulators complete."""
        yield


class PersistentScheduler(TileScheduler):
    """As many clusters are launched as the card holds at once, and they take the tiles in turn."""

    loops_over_tiles = True

    @staticmethod
    def applies(plan: "MainLoopPlan") -> bool:
        return plan.persistent and not plan.signature.ragged

    def clusters(self, tiles: Expr) -> Expr:
        return minimum(tiles, self.plan.resident_clusters)
