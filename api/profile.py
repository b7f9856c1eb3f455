"""`Program.profile`: runs a program whose GEMM kernels record their timelines, and measures what that costs."""

import base64
import io
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from matweld.fusion.dtypes import DataType
from matweld.fusion.errors import InputError
from matweld.fusion.ir import Node
from matweld.runtime.display import preformatted
from matweld.runtime.executor import Inputs, Runner, runner
from matweld.runtime.steps import GemmStep, Step, Values
from matweld.runtime.tensors import layout_of
from matweld.runtime.timeline.picture import draw
from matweld.runtime.timeline.records import is_complete, spans_of
from matweld.runtime.timeline.report import Timeline
from matweld.runtime.writes import with_spares
from matweld.scheduler.context import PRODUCER_WARPS
from matweld.scheduler.marks import RECORD_BYTES
from matweld.tuning.timer import Replay, race, rotation

if TYPE_CHECKING:
    from matweld.program import Program

FIRST_ROWS = 32
HOPPER_PEAK = 8192  # an SM's FLOPs in a cycle, for operands of one byte
MAX_BYTES = 1 << 30  # of one kernel's records


@dataclass(frozen=True)
class Profile:
    """`microseconds` is the time of one call of the whole program, and `timed_microseconds` that with clock reads."""

    timelines: list[Timeline]
    card: str
    microseconds: float
    timed_microseconds: float

    @property
    def overhead(self) -> float:
        """The share by which the clock reads slowed the program."""
        return self.timed_microseconds / self.microseconds - 1

    def __str__(self) -> str:
        times = (
            f"A call takes {self.microseconds:.1f} microseconds on {self.card}, and {self.timed_microseconds:.1f} with"
            f" the clock reads: an overhead of {self.overhead:.1%}."
        )
        return "\n\n".join([*map(str, self.timelines), times])

    def __repr__(self) -> str:
        return str(self)

    def save_picture(self, path: str | os.PathLike[str]) -> None:
        """Writes a .png or an .svg file."""
        _write(path, self._picture(picture_format(path)))

    def _picture(self, kind: str) -> bytes:
        draw(self.timelines).savefig(stored := io.BytesIO(), format=kind)
        return stored.getvalue()

    def _repr_html_(self) -> str:
        picture = base64.b64encode(self._picture("png")).decode()
        return f'{preformatted(str(self))}<img alt="The timeline" src="data:image/png;base64,{picture}">'

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON that ui.perfetto.dev opens. The kernels follow each other with no gap."""
        events, offset = list[dict[str, Any]](), 0.0
        for number, timeline in enumerate(self.timelines, start=1):
            events += timeline.events(1000 * number, offset)
            offset += timeline.microseconds
        _write(path, json.dumps({"displayTimeUnit": "ns", "traceEvents": events}).encode())


def picture_format(path: str | os.PathLike[str]) -> str:
    if (kind := Path(path).suffix.lower()[1:]) not in ("png", "svg"):
        raise InputError(f"a timeline is drawn into a .png or an .svg file, not into {str(path)!r}")
    return kind


def _write(path: str | os.PathLike[str], content: bytes) -> None:
    try:
        Path(path).expanduser().write_bytes(content)
    except OSError as error:
        raise InputError(f"{str(path)!r} cannot be written: {error.strerror}") from None


@dataclass
class _Records(Step):
    """Gives a timed kernel the tensor that it writes."""

    node: Node
    tensor: torch.Tensor

    def run(self, values: Values, device: torch.device) -> None:
        values[self.node] = self.tensor


class TimedProgram:
    """A program's steps, with room for so many `rows` of records in each GEMM kernel's tracks."""

    def __init__(self, program: "Program", rows: Sequence[int]) -> None:
        self.program, self.rows, self.records = program, rows, list[torch.Tensor]()
        steps = [
            own for step in program._steps for own in (self._timed(step) if isinstance(step, GemmStep) else [step])
        ]
        self.run: Runner = runner(program._graph, steps, program._device)

    @classmethod
    def that_fits(cls, program: "Program", inputs: Inputs, spare: int = 1) -> "TimedProgram":
        """How many waits block is known only after a run. This has `spare` times the rows that one run needed."""
        timed = cls(program, [FIRST_ROWS * spare] * len(program._gemms))
        while True:
            timed.run(inputs)
            fits = [is_complete(_words(records[: len(records) // spare])) for records in timed.records]
            if all(fits):
                return timed
            timed = cls(program, [rows if fit else 2 * rows for rows, fit in zip(timed.rows, fits, strict=True)])

    def _timed(self, step: GemmStep) -> list[Step]:
        launch, rows = step.kernel.ir.launch, self.rows[len(self.records)]
        tracks = launch.ctas(step.kernel._layouts) * launch.threads // 32
        if rows * tracks * RECORD_BYTES > MAX_BYTES:
            raise InputError(
                f"the timeline of {step.kernel.name} would take more than {MAX_BYTES >> 30} GiB; profile smaller sizes"
            )
        records = _Records(
            Node(DataType.Int, ()), torch.zeros(rows, tracks, dtype=torch.int64, device=self.program._device)
        )
        self.records.append(records.tensor)
        kernel = step.kernel._timed(layout_of(records.tensor))
        return [records, replace(step, kernel=kernel, arguments=[*step.arguments, records.node])]

    def timelines(self) -> list[Timeline] | None:
        """Those of the last run, unless a track ran out of room."""
        found, target = [], self.program._target
        for step, records in zip(self.program._gemms, map(_words, self.records), strict=True):
            if not is_complete(records):
                return None
            kernel = step.kernel
            producers = PRODUCER_WARPS if kernel.params.warp_specialized else 0
            spans = spans_of(records, kernel.ir.launch.threads // 32, producers)
            peak = HOPPER_PEAK // kernel._plan.signature.dtype.itemsize if "wgmma" in target.features else None
            found.append(Timeline(kernel.name, step.source_line, step.flops, target.sm_count, spans, peak))
        return found


def _words(records: torch.Tensor) -> Any:
    return records.cpu().numpy().view("u4").reshape(*records.shape, 2)


def profile(program: "Program", inputs: Inputs) -> Profile:
    """The timelines are those of the last call of a benchmark, whose inputs are not in L2."""
    if program._gpu is None:
        raise InputError(
            f"a profile reads a GPU's clocks, so it takes CUDA tensors, and these are on {program._device}"
        )
    if not program._gemms:
        raise InputError("this program has no GEMM kernel to profile; explain() says why")
    with torch.cuda.device(program._gpu), torch.no_grad():
        sets, spare = rotation(inputs := with_spares(program._graph, inputs)), 2
        plain = Replay(lambda *given: program._run(given), sets)
        while True:
            timed = TimedProgram.that_fits(program, inputs, spare)
            times = race([plain, Replay(lambda *given, run=timed.run: run(given), sets)])
            if timelines := timed.timelines():
                return Profile(timelines, torch.cuda.get_device_name(), *times)
            spare *= 4
