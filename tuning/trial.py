"""Compiles, checks and times the schedules of one GEMM, on random tensors that lie as the real ones do.

No op around the GEMM runs, and neither the user's tensors nor PyTorch's random state are touched.
"""

import functools
import math
import os
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from matweld.fusion.caller import warn
from matweld.fusion.dtypes import FP4, DataType, copyable
from matweld.fusion.errors import BankConflictWarning, InputError, ScheduleError
from matweld.fusion.ir import Node
from matweld.fusion.space import RESULT_ROLES
from matweld.lowering.destinations import Destination
from matweld.lowering.finish import Partials
from matweld.lowering.gemm import Gemm
from matweld.lowering.joined import merged
from matweld.lowering.tuned import Tunable
from matweld.runtime.steps import GemmStep, KernelStep, Tuned, Values
from matweld.scheduler.params import MatmulParams
from matweld.tuning.key import tuned_m
from matweld.tuning.launches import gemms_of, launch_key
from matweld.tuning.timer import REPLAYS, Replay, race, rotation

CANDIDATES, FINALISTS = 24, 4
MAX_SECONDS = 10  # of the first race; a problem that is too long for that has fewer candidates
MARGIN = 1.005  # by which a winner must beat the heuristic's choice
STRAY_SHARE = 1e-5  # of an output's elements, which a comparison may flip when the sum rounds another way

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
stderr = Console(stderr=True)  # the commands' too, so that the bars of both nest


class Contender:
    """A GEMM's steps under one set of params, as a function of its `inputs`."""

    def __init__(self, gemm: Tunable, params: MatmulParams, device: torch.device) -> None:
        self.params, self.device, self._partials = params, device, Partials()
        variant, schedule = gemm.under(params).search().best()
        self._steps = merged(variant.steps(schedule, self._partials))
        self._gemm = next(step for step in self._steps if isinstance(step, GemmStep))
        self._kernels = [step for step in self._steps if isinstance(step, KernelStep)]
        self.inputs = {node for step in self._steps for node in step.takes if node.is_scalar or node in gemm.placements}

    def compile(self) -> bool:
        """Whether ptxas has neither spilled nor complained."""
        return not any(step.kernel.resources.spill_bytes or step.kernel.resources.warnings for step in self._kernels)

    def prepare(self) -> None:
        for step in self._kernels:
            step.prepare(self.device)

    def run(self, given: Values) -> Values:
        values = given.copy()
        for step in self._steps:
            step.run(values, self.device)
        return values

    def results(self, given: Values) -> list[torch.Tensor]:
        """Outputs start as NaNs, so an element that is not written shows. A reduction's parts are combined."""
        allocate = self._gemm.allocate
        self._gemm.allocate = lambda *args: _poisoned(allocate(*args))
        values, self._gemm.allocate = self.run(given), allocate
        results = {output.base: values[output.base] for output in self._gemm.outputs}
        for reduction, own in self._partials.items():
            size = reduction.space.size_of(*RESULT_ROLES)
            first = results[own.of(reduction)[0].base][: own.parts * size].view(own.parts, size)
            varying = {*(x.base for x in own.buffers), reduction.exponentials}  # with the tiles
            results = {node: x for node, x in results.items() if node not in varying}
            results[reduction.node] = functools.reduce(reduction.op.meaning, first)
        return list(results.values())


def fastest(gemm: Tunable, device: torch.device) -> Tuned:
    with Progress(console=stderr, transient=True, disable=not stderr.is_terminal) as progress:
        bar = progress.add_task(f"Tuning {escape(launch_key(gemm).split(';')[0])}", total=3 * CANDIDATES)
        advance = functools.partial(progress.advance, bar)
        with timing_on(device):
            contenders = compiled(gemm, device, advance)
            given = telling_inputs(gemm, contenders[0])
            right = checked(contenders, given, advance)
            times = timed(right, given)
            advance(CANDIDATES)
            # The least of many noisy times is too low, so the best few race again.
            finalists = [right[0], *sorted(right[1:], key=lambda x: times[right.index(x)])[:FINALISTS]]
            times = timed(finalists, given)
    best = min(range(len(times)), key=lambda i: times[i] * (MARGIN if i else 1))
    return Tuned(round(times[best], 2), round(times[0], 2), finalists[best].params, "a trial that was not saved")


def candidates(gemm: Tunable, count: int) -> list[MatmulParams]:
    search = gemm.search()
    return search.shortlist(count, tuned_m(search.m))


def timing_on(device: torch.device) -> torch.cuda.device:
    if torch.cuda.is_current_stream_capturing():
        raise InputError("autotune cannot time a new problem while a CUDA graph is captured; call it once before")
    return torch.cuda.device(device)


def compiled(gemm: Tunable, device: torch.device, advance: Callable[[], None]) -> list[Contender]:
    """The heuristic's choice, and the other candidates that compile cleanly. NVRTC runs outside Python's lock."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool, warnings.catch_warnings():
        warnings.simplefilter("ignore", BankConflictWarning)  # a winner warns when it is lowered
        jobs = {}
        for params in candidates(gemm, CANDIDATES):
            contender = Contender(gemm, params, device)
            jobs[contender] = pool.submit(contender.compile)
            jobs[contender].add_done_callback(lambda _: advance())
        return [contender for i, (contender, job) in enumerate(jobs.items()) if job.result() or i == 0]


def checked(contenders: Sequence[Contender], given: Values, advance: Callable[[], None]) -> list[Contender]:
    """The first contender, and those that give its results."""
    first, *others = contenders
    right, expected = [first], first.results(given)
    for contender in others:
        advance()
        try:
            contender.prepare()
        except ScheduleError:
            continue
        if all(map(_agrees, contender.results(given), expected)):
            right.append(contender)
        else:
            warn(
                f"the result of {contender.params} differs from that of {first.params}, so it is no candidate; please"
                " report this as a fault of matweld"
            )
    return right


def timed(contenders: Sequence[Contender], given: Values) -> list[float]:
    """The microseconds of each contender. Those for which there is no time get infinity."""
    sets, pool = rotation(list(given.values())), torch.cuda.graph_pool_handle()

    def replay(contender: Contender) -> Replay:
        return Replay(lambda *inputs: contender.run(dict(zip(given, inputs, strict=True))), sets, pool)

    first = replay(contenders[0])
    count = max(2, int(MAX_SECONDS * 1e6 / (first.start()() * len(sets) * (REPLAYS + 1))))
    return [*race([first, *map(replay, contenders[1:count])]), *[torch.inf] * len(contenders[count:])]


def telling_inputs(gemm: Tunable, contender: Contender) -> Values:
    """Normal random inputs, or their magnitudes if more results are then finite, as under a root or a logarithm."""
    contender.prepare()

    def finite_share(given: Values) -> float:
        floats = (x.float() for x in contender.results(given) if x.is_floating_point())
        return min((x.isfinite().float().mean().item() for x in floats), default=1)

    normal = _random_inputs(gemm, contender, signed=True)
    if (share := finite_share(normal)) > 0.9:
        return normal
    positive = _random_inputs(gemm, contender, signed=False)
    return positive if finite_share(positive) > share else normal


def _random_inputs(gemm: Tunable, contender: Contender, signed: bool) -> Values:
    device, nodes = contender.device, contender.inputs
    generator, given = torch.Generator(device).manual_seed(0), Values()
    has_fp4 = any(node.dtype is FP4 for node in nodes)
    routing = {node: draw for own in gemms_of(gemm) for node, draw in _routing(own, generator).items()}
    for node in sorted(nodes, key=lambda node: node.position):
        if node.is_scalar:
            given[node] = 0.5
            continue
        layout, dtype = gemm.placements[node].layout, node.dtype.value
        shape, strides = layout.shape, layout.strides
        distinct = [size if stride else min(size, 1) for size, stride in zip(shape, strides, strict=True)]
        values = torch.randn(distinct, device=device, generator=generator)
        if node in routing:
            values = routing[node](distinct)
        elif node.dtype is FP4:
            values = (64 * values.abs()).to(torch.uint8).view(dtype)
        elif node.dtype is DataType.Bool:
            values = values > 0
        elif not dtype.is_floating_point or (has_fp4 and dtype is torch.float8_e4m3fn):  # those are scales
            values = 4 * values.abs()
        elif not signed:
            values = values.abs()
        offset = layout.misalignment // dtype.itemsize
        storage = torch.empty(offset + layout.span, dtype=dtype, device=device)
        copyable(storage).as_strided(distinct, strides, offset).copy_(copyable(values.to(dtype)))
        given[node] = storage.as_strided(shape, strides, offset)
    return given


def _routing(gemm: Gemm, generator: torch.Generator) -> dict[Node, Callable[[list[int]], torch.Tensor]]:
    """Draws each index among its source's rows, and the offsets of groups that differ by about a third."""

    def uniform(shape: list[int]) -> torch.Tensor:
        return torch.rand(shape, device=generator.device, generator=generator, dtype=torch.double)

    def index(rows: int, shape: list[int]) -> torch.Tensor:
        return uniform(shape) * rows

    def offsets(size: int, shape: list[int]) -> torch.Tensor:
        ends = (0.5 + uniform(shape)).flatten().cumsum(0)
        return (ends / ends[-1] * size).view(shape)

    def distinct(rows: int, shape: list[int]) -> torch.Tensor:
        """Two rows that were scattered to one place would race."""
        return uniform([max(rows, math.prod(shape))]).argsort()[: math.prod(shape)].view(shape)

    draws = {x.args[1]: functools.partial(index, x.args[0].shape[0]) for x in gemm.region.gathers}
    for use in gemm.region.outputs:
        if isinstance(own := gemm.placements[use.node].layout, Destination):
            draws |= {node: functools.partial(distinct, rows) for node, rows in own.write.indices}
    if gemm.groups:
        draws[gemm.groups.offsets] = functools.partial(offsets, gemm.cut_size)
    return {gemm.placements[node].base: draw for node, draw in draws.items()}


def _poisoned(output: torch.Tensor) -> torch.Tensor:
    output.new_empty(0, dtype=torch.uint8).set_(output.untyped_storage()).fill_(0xFF)
    return output


def _unwritten(output: torch.Tensor) -> int:
    """No NaN that a kernel computes has every bit set."""
    return int((output.view(_INTEGERS[output.itemsize]) == -1).sum()) if output.is_floating_point() else 0


def _agrees(result: torch.Tensor, expected: torch.Tensor) -> bool:
    """Whether each element is within a few roundings of it and of a typical one."""
    if _unwritten(result) > _unwritten(expected):
        return False
    tolerance = max(2**-6, 2 * torch.finfo(expected.dtype).eps) if expected.is_floating_point() else 0
    result, expected = (x.float() if x.is_floating_point() else x.view(torch.uint8).float() for x in (result, expected))
    typical = expected.nan_to_num(0, 0, 0).abs().mean().item()
    strays = ~torch.isclose(result, expected, tolerance, tolerance * typical, equal_nan=True)
    return strays.sum().item() <= STRAY_SHARE * expected.numel()
