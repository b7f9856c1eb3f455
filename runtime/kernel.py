"""A generated kernel, at every stage from params to cubin."""

import copy
import functools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from matweld.analysis.banks.kernel import kernel_report
from matweld.analysis.banks.report import BankReport, Fix
from matweld.analysis.simulator.launch import simulate
from matweld.codegen.cuda import print_cuda
from matweld.codegen.ir import KernelIR
from matweld.codegen.launch import TensorLayout
from matweld.codegen.target import Target
from matweld.codegen.toolchain import cache, nvrtc, sass
from matweld.fusion.caller import warn
from matweld.fusion.errors import BankConflictWarning, InputError, ScheduleError
from matweld.runtime.display import folded, highlighted, preformatted, sass_listing
from matweld.runtime.launcher import Launcher
from matweld.runtime.naming import kernel_name
from matweld.runtime.protocol import check_elementwise, check_protocol, check_row_pass
from matweld.scheduler.elementwise.combine import CombineSignature
from matweld.scheduler.elementwise.copy import CopySignature
from matweld.scheduler.elementwise.kernels import ElementwiseSignature
from matweld.scheduler.elementwise.rebase import RebaseSignature
from matweld.scheduler.elementwise.tile_table import TileTableSignature
from matweld.scheduler.families import build_kernel
from matweld.scheduler.params import MatmulParams
from matweld.scheduler.search.remedies import remedies
from matweld.scheduler.search.schedule import Schedule

RECENT = 1024  # kernels that are kept for later programs, beside all that a program uses
NVRTC_THREADS = 8
LINEINFO_DIR = "MATWELD_LINEINFO_DIR"


class _Code:
    """What the kernels for all sizes share."""

    def __init__(self, ir: KernelIR, target: Target, signature: Hashable) -> None:
        source = print_cuda(ir)
        self.ir, self.target = replace(ir, name=kernel_name(ir, source.text, signature)), target
        self.source = replace(source, text=source.text.replace(f"\n{ir.name}(", f"\n{self.ir.name}("))
        self.first_report: BankReport | None = None
        self._binary: nvrtc.Compiled | None = None
        self._compiling = threading.Lock()

    @property
    def binary(self) -> nvrtc.Compiled:
        """Python 3.11's cached_property has one lock for all instances, under which kernels would compile in turn."""
        with self._compiling:
            self._binary = self._binary or self._compiled()
        return self._binary

    def _compiled(self) -> nvrtc.Compiled:
        text, arch, fmad = self.source.text, self.target.arch, self.ir.fmad
        if not (folder := os.environ.get(LINEINFO_DIR)):
            return cache.compiled(text, arch, fmad)
        path = Path(folder, f"{self.ir.name}.cu").expanduser().absolute()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        except OSError as error:
            raise InputError(f"{LINEINFO_DIR} is {folder}, where no source can be kept: {error.strerror}") from None
        return cache.compiled(text, arch, fmad, lineinfo=True, name=str(path))

    def report(self, layouts: Sequence[TensorLayout]) -> BankReport:
        return kernel_report(self.ir, layouts, self.source.lines)


_live: weakref.WeakValueDictionary[Hashable, _Code] = weakref.WeakValueDictionary()


@functools.lru_cache(RECENT)
def _built(build: Callable[..., KernelIR], signature: Hashable, target: Target, *choices: Hashable) -> _Code:
    """Builds a kernel once for all the programs that are alive, however many kernels those have."""
    key = build, signature, target, choices
    return _live.get(key) or _live.setdefault(key, _Code(build(signature, target, *choices), target, signature))


class Kernel:
    """A kernel with the sizes of its launch. NVRTC runs when its output is first needed.

    One that has no MMA has no choices either, so its `params` are empty.
    """

    def __init__(self, code: _Code, layouts: Sequence[TensorLayout], params: MatmulParams) -> None:
        self._code, self._layouts, self.params = code, tuple(layouts), params

    @property
    def name(self) -> str:
        """The name of its function in the CUDA, and so in a profile. It ends with a digest of the code."""
        return self.ir.name

    @property
    def ir(self) -> KernelIR:
        return self._code.ir

    @property
    def cuda(self) -> str:
        return self._code.source.text

    @property
    def ptx(self) -> str:
        return self._code.binary.ptx

    @property
    def sass(self) -> str:
        """The machine code, in which each run of instructions follows the line of `cuda` that it came from."""
        with_lines = cache.compiled(self.cuda, self._code.target.arch, self.ir.fmad, lineinfo=True).cubin
        own, lined = (sass.disassemble(cubin)[self.name] for cubin in (self.cubin, with_lines))
        title = f"// {self.name} for {self._code.target.arch}: {len(own):,} instructions\n"
        if [x.text for x in own] != [x.text for x in lined]:
            title += f"// Line information changes this kernel's code. This is what runs if {LINEINFO_DIR} is set.\n"
        return title + sass_listing(self.cuda, lined)

    @property
    def cubin(self) -> bytes:
        return self._code.binary.cubin

    @property
    def resources(self) -> nvrtc.Resources:
        return nvrtc.resources(self._code.binary.log, self.ir.launch.smem_bytes, self.ir.launch.threads)

    def bank_conflicts(self) -> BankReport:
        """Every shared-memory access of the launch. A conflict comes with params that were checked to remove it."""
        return self._code.report(self._layouts)

    def check(self) -> None:
        """Simulates small launches that exercise every barrier, whatever the sizes. Raises `SimulationError`."""
        raise NotImplementedError

    def _launcher(self, device: int) -> Launcher:
        assumed, registers = self.ir.launch.registers, self.resources.registers
        if assumed not in (0, registers):  # setmaxnreg would wait for ever
            raise ScheduleError(
                f"ptxas gave each thread {registers} registers where the warp roles share out {assumed};"
                " use warp_specialized=False or a smaller warp_tile"
            )
        return Launcher(self.ir.name, self.ir.launch, self.cubin, self._layouts, device)

    def _simulate(self, tensors: Sequence[torch.Tensor], scalars: Sequence[float]) -> None:
        simulate(self.ir, self._code.source, self._layouts, [*tensors, *scalars])

    def __repr__(self) -> str:
        return f"<Kernel {self.name} {self.params}>"

    def _repr_html_(self, is_open: bool = True) -> str:
        """It compiles nothing."""
        launch = self.ir.launch
        facts = (
            f"{launch.ctas(self._layouts):,} CTAs of {launch.threads} threads, each with {launch.smem_bytes:,} bytes"
        )
        return folded(self.name, preformatted(f"{facts} of shared memory") + highlighted(self.cuda), is_open)


def compile_ahead(kernels: Iterable[Kernel]) -> None:
    """Starts NVRTC in other threads. A launch waits for that, and runs it again to raise its error, if it had one."""
    for kernel in kernels:
        _nvrtc_threads(os.getpid()).submit(getattr, kernel._code, "binary")


@functools.cache
def _nvrtc_threads(process: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads."""
    return ThreadPoolExecutor(NVRTC_THREADS, "matweld-nvrtc")


class ElementwiseKernel(Kernel):
    def __init__(
        self,
        signature: ElementwiseSignature | CopySignature | CombineSignature | TileTableSignature | RebaseSignature,
        target: Target,
        layouts: Sequence[TensorLayout],
    ) -> None:
        super().__init__(_built(type(signature).build, signature, target), layouts, MatmulParams())
        self._signature = signature

    def check(self) -> None:
        check_elementwise(self._signature.arguments, self.ir, self._code.source)


class RowKernel(ElementwiseKernel):
    def check(self) -> None:
        check_row_pass(self._signature.arguments, self.ir, self._code.source, self._layouts)


class GemmKernel(Kernel):
    """Its code is written when it is first needed. That of a part of a larger launch never is."""

    def __init__(self, schedule: Schedule, layouts: Sequence[TensorLayout], watchdog: bool) -> None:
        self._schedule, self._plan, self._watchdog = schedule, schedule.plan, watchdog
        self._layouts, self.params = tuple(layouts), self._plan.params

    @functools.cached_property
    def _code(self) -> _Code:  # type: ignore[override]
        return _built(build_kernel, self._plan.signature, self._plan.target, self.params, self._watchdog)

    def _warn_of_conflicts(self) -> None:
        code, schedule = self._code, self._schedule
        code.first_report = report = code.first_report or self.bank_conflicts()
        if report.conflicts:
            worst = max(report.conflicts, key=lambda access: access.ways)
            remedy = "".join(f"{fix.description}, or " for fix in report.fixes)
            warn(
                f"{worst.label} has a bank conflict of {worst.ways} ways with {schedule.forced};"
                f" {remedy}see kernel.bank_conflicts()",
                BankConflictWarning,
            )

    def bank_conflicts(self) -> BankReport:
        report = super().bank_conflicts()
        if report.conflicts:
            for fix in self._fixes():
                if fix.report.is_clean:
                    return replace(report, fixes=(fix,))
        return report

    def check(self) -> None:
        check_protocol(self._plan, self.ir, self._code.source)

    def _timed(self, records: TensorLayout) -> "GemmKernel":
        """The same kernel with clock reads, which it writes to one more tensor."""
        twin = copy.copy(self)
        twin._code = _built(build_kernel, self._plan.signature, self._plan.target, self.params, False, True)
        twin._layouts = (*self._layouts, records)
        return twin

    def _fixes(self) -> Iterator[Fix]:
        signature, target = self._plan.signature, self._plan.target
        for changes in remedies(self._schedule):
            try:
                code = _built(build_kernel, signature, target, replace(self.params, **changes), False)
            except ScheduleError:
                continue
            settings = (
                f"{name}={value}{' (bytes)' if name == 'epilogue_swizzle' else ''}" for name, value in changes.items()
            )
            yield Fix(f"set {', '.join(settings)}", changes, code.report(self._layouts))
