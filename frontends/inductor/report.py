"""What the backend has done with each graph, for `matweld.backend_report`."""

import re
import textwrap
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from matweld.explain import WIDTH
from matweld.fusion.errors import counted, shortened
from matweld.program import Program
from matweld.runtime.steps import GemmStep

MAX_GRAPHS = 1024  # the report keeps this many of the latest graphs
MAX_OPS_WIDTH = 32  # a longer list of ops runs past its column

T = TypeVar("T")


@dataclass(frozen=True)
class UnfusedOp:
    """An op that stayed in PyTorch. `reason` completes the sentence "not fused, because"."""

    op: str
    layer: str
    source_line: str
    reason: str


@dataclass(frozen=True)
class FusedCall:
    """One call of a custom op in a graph. `after` has the ops beside it that stayed in Inductor's code."""

    op: str
    layers: tuple[str, ...]
    fused: tuple[str, ...]
    after: tuple[UnfusedOp, ...]
    program: Program

    @property
    def sizes(self) -> str:
        """M x N x K of each of its GEMMs. A bar stands between those that share a launch."""
        return ", ".join(map(_sizes, self.program._gemms))


def _sizes(gemm: GemmStep) -> str:
    if gemm.parts:
        return " | ".join(map(_sizes, gemm.parts))
    mnk = f"{gemm.m}x{gemm.n}x{gemm.k}"
    if gemm.groups:
        return f"{mnk} in {counted(gemm.groups, 'group')}"
    return f"{gemm.batches} of {mnk}" if gemm.batches > 1 else mnk


@dataclass
class GraphReport:
    kind: str
    products: int = 0
    grouped: int = 0  # of those products
    taken: list[FusedCall] = field(default_factory=list)
    left: list[UnfusedOp] = field(default_factory=list)  # the products that no kernel computes
    others: Counter[str] = field(default_factory=Counter)  # all other ops that Inductor has

    @property
    def signature(self) -> Hashable:
        """A value that is equal for graphs that differ only in their layers and source lines."""
        calls, left = tuple((x.op, x.sizes) for x in self.taken), tuple((x.op, x.reason) for x in self.left)
        return self.kind, calls, left, frozenset(self.others.items())


GRAPHS: deque[GraphReport] = deque(maxlen=MAX_GRAPHS)


class BackendReport:
    """`str` gives what was fused, what was left, and why. Equal graphs, and equal programs in them, appear once."""

    def __init__(self, graphs: list[GraphReport]) -> None:
        self._graphs = graphs

    @property
    def programs(self) -> list[Program]:
        """One program for each op that was put into a graph, at the sizes for which that graph was compiled."""
        return [call.program for graph in self._graphs for call in graph.taken]

    @property
    def unfused(self) -> list[str]:
        """The products that were left to PyTorch."""
        return [left.op + _within([left.layer]) for graph in self._graphs for left in graph.left]

    def __str__(self) -> str:
        if not self._graphs:
            return 'No graph has been compiled with backend="matweld". That happens at the first call.'
        distinct = _grouped((call for graph in self._graphs for call in graph.taken), lambda x: (x.op, x.sizes))
        totals = f"{counted(len(self._graphs), 'graph')} with {counted(len(distinct), 'distinct program')}"
        lines = [f"{_share(self._graphs)} run as generated kernels, in {totals}."]
        for graphs in _grouped(self._graphs, lambda graph: graph.signature):
            lines += ["", *_describe(graphs)]
        return "\n".join(lines)

    __repr__ = __str__


def backend_report() -> BackendReport:
    """Reports on all that `torch.compile(backend="matweld")` compiled since the start or `torch.compiler.reset()`."""
    return BackendReport(list(GRAPHS))


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _share(graphs: list[GraphReport]) -> str:
    products = sum(graph.products for graph in graphs)
    share = f"{products - sum(len(graph.left) for graph in graphs)} of {products} products"
    grouped = sum(graph.grouped for graph in graphs)
    return f"{share} ({grouped} grouped)" if grouped else share


def _describe(graphs: list[GraphReport]) -> Iterator[str]:
    """Yields the lines for some equal graphs, with counts that cover them all."""
    repeats = f", {len(graphs)} equal graphs" if len(graphs) > 1 else ""
    yield f"{graphs[0].kind.capitalize()}{repeats}: {_share(graphs)}."
    calls = [call for graph in graphs for call in graph.taken]
    if calls:
        yield from _table(calls)
    for left in _grouped((x for graph in graphs for x in graph.left), lambda x: (x.op, x.reason)):
        where = _within([x.layer for x in left])
        yield _wrapped(f"  {len(left)} x {left[0].op}{where}: left to PyTorch, because {left[0].reason}.")
        yield from _source_lines(left)
    for after in _grouped((x for call in calls for x in call.after), lambda x: x.reason):
        yield _wrapped(f"  Not fused: {', '.join(dict.fromkeys(x.op for x in after))}, because {after[0].reason}.")
        yield from _source_lines(after)
    if others := sum((graph.others for graph in graphs), Counter[str]()):
        yield _wrapped(f"  Inductor has: {', '.join(f'{count} {op}' for op, count in others.most_common())}.")


def _table(calls: list[FusedCall]) -> Iterator[str]:
    """Yields a row for each distinct program. Its id ends the name that its op has in a profile."""
    rows = [("Calls", "Id", "M x N x K", "Ops", "Layers")]
    for equal in _grouped(calls, lambda call: (call.op, call.sizes)):
        first, layers = equal[0], _layer_names([layer for call in equal for layer in call.layers])
        rows.append((str(len(equal)), first.op.rpartition("_")[2], first.sizes, " ".join(first.fused), layers))
    widths = [min(max(map(len, column)), MAX_OPS_WIDTH) for column in zip(*rows, strict=True)]
    for count, *cells in rows:
        yield _wrapped("  ".join(["", count.rjust(widths[0]), *map(str.ljust, cells, widths[1:])]))


def _source_lines(ops: list[UnfusedOp]) -> Iterator[str]:
    for same in _grouped((x for x in ops if x.source_line), lambda x: x.source_line):
        names = ", ".join(f"{count} {op}" for op, count in Counter(x.op for x in same).items())
        yield shortened(f"      {names} at {same[0].source_line}", WIDTH)


def _within(layers: list[str]) -> str:
    return f" in {names}" if (names := _layer_names(layers)) else ""


def _layer_names(layers: list[str]) -> str:
    """Turns Dynamo's paths, such as `L['self'].h[0].mlp.up`, into one list, such as `h.[0-31].mlp.{up, gate}`."""
    paths = (re.sub(r"^[LG]\['\w+'\]|\._modules", "", layer) for layer in layers)
    paths = (re.sub(r"\[['\"]?([^\]]*?)['\"]?\]", r".\1", path).strip(".") for path in paths)
    alike = _grouped(filter(None, paths), lambda path: re.sub(r"\b\d+\b", "*", path))
    merged = [[*map(_merged_part, zip(*(path.split(".") for path in own), strict=True))] for own in alike]
    names = []
    for siblings in _grouped(merged, lambda parts: tuple(parts[:-1])):
        last = ", ".join(parts[-1] for parts in siblings)
        names.append(".".join([*siblings[0][:-1], last if len(siblings) == 1 else f"{{{last}}}"]))
    return ", ".join(names)


def _merged_part(parts: Iterable[str]) -> str:
    """One part of several paths: itself, a range of layer numbers, or a star."""
    first, *others = distinct = sorted({*parts}, key=lambda part: (len(part), part))
    if not others:
        return first
    is_range = all(map(str.isdecimal, distinct)) and int(others[-1]) - int(first) == len(others)
    return f"[{first}-{others[-1]}]" if is_range else "*"


def _wrapped(line: str) -> str:
    return textwrap.fill(line, WIDTH, subsequent_indent=" " * 10, break_on_hyphens=False)
