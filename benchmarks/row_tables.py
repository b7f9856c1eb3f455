"""The tables and the chart of the rows of workloads.csv."""

import csv
from collections.abc import Callable
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

from matplotlib.figure import Figure
from measuring import HERE, ROWS, read, schedule, table

from matweld.cli.workloads import Workload

SIZES, SPEED = "M x N x K", "Speed over it"
WIN, LOSS = "#2a6fb0", "#d0482e"


@dataclass(frozen=True)
class Result:
    work: Workload
    bench: dict[str, Any]
    limited: dict[str, Any]  # empty if it was not run at the power limit
    back_to_back: dict[str, Any]  # empty if it is not compared with a stated time
    peers: dict[str, Any]
    stated: dict[str, str]

    @property
    def sizes(self) -> str:
        return (f"{self.work.batch} of " if self.work.batch else "") + f"{self.work.m}x{self.work.n}x{self.work.k}"

    @property
    def speed(self) -> float:
        return self.bench["speedup"]

    @property
    def schedule(self) -> str:
        return schedule(self.bench["kernels"][0]["params"])

    def over_stated(self, peer: str) -> float:
        return float(self.stated[peer]) / self.back_to_back["microseconds"]

    def over_best_peer(self) -> float:
        return min(self.peers["speeds"].values())

    def over_max_autotune(self) -> float:
        return self.over_stated("max_autotune")

    def over_compilers(self) -> list[str]:
        return [f"{self.peers['speeds'][peer]:.2f}" for peer in ("eager", "torch.compile")]


def results() -> dict[str, list[Result]]:
    """By class. It fails if a row of workloads.csv has no result."""
    names = "rows", "power_limit", "back_to_back"
    bench, *others = ({f"{x['group']}/{x['name']}": x for x in read(name)["rows"]} for name in names)
    peers, card = read("peers")["rows"], read("rows")["card"]
    with (HERE / "peers.csv").open() as file:
        stated = {f"{x['group']}/{x['name']}": x for x in csv.DictReader(file) if x["card"] in card.split()}
    found: dict[str, list[Result]] = {}
    for label, work in ROWS.items():
        result = Result(work, bench[label], *(source.get(label, {}) for source in (*others, peers, stated)))
        found.setdefault(class_of(work), []).append(result)
    return found


def class_of(work: Workload) -> str:
    if work.group == "fp8":
        return "FP8, M " + ("up to 64" if work.m <= 64 else "172 and 448" if work.m < 4096 else "4096")
    if work.group == "plain":
        return "Odd N" if work.n % 2 else "Plain GEMMs"
    if work.m <= 128:
        return "Small M"
    return {"fused": "Epilogues", "dual": "Dual GEMMs"}.get(work.group, "Other fusions")


def ratio(speed: float) -> str:
    return f"{speed:.3f}"


def timed(row: dict[str, Any]) -> list[object]:
    return [row["microseconds"], row["peer_microseconds"], ratio(row["speedup"])]


def mean(rows: list[Result], speed: Callable[[Result], float]) -> str:
    return ratio(geometric_mean(map(speed, rows)))


def summary(classes: dict[str, list[Result]]) -> str:
    def line(name: str, rows: list[Result]) -> list[object]:
        speeds = [row.speed for row in rows]
        return [name, len(rows), *map(ratio, (geometric_mean(speeds), min(speeds), max(speeds)))]

    return table(["Speed over the bare GEMM's", "Rows", "Mean", "Worst", "Best"], map(line, classes, classes.values()))


def plain(classes: dict[str, list[Result]]) -> str:
    rows = classes["Plain GEMMs"] + classes["Odd N"]
    lines = ([x.work.name, x.sizes, x.work.layout, x.schedule, *timed(x.bench)] for x in rows)
    return table(["Row", SIZES, "Layout", "Schedule", "matweld", "cuBLAS", SPEED], lines, 4)


def power_limit(classes: dict[str, list[Result]]) -> str:
    rows = [x for own in classes.values() for x in own if x.limited]
    lines = [[x.work.name, *timed(x.limited)] for x in rows]
    return table(
        ["Row", "matweld", "cuBLAS", SPEED], [*lines, ["Mean", "", "", mean(rows, lambda x: x.limited["speedup"])]]
    )


def epilogues(classes: dict[str, list[Result]]) -> str:
    rows, best = classes["Epilogues"], (Result.over_best_peer, Result.over_max_autotune)
    lines = [
        [x.work.name, x.sizes, f"`{x.work.op}`", *timed(x.bench), *x.over_compilers(), *(f"{of(x):.2f}" for of in best)]
        for x in rows
    ]
    last = ["Mean", *[""] * 4, mean(rows, lambda x: x.speed), "", "", *(mean(rows, of) for of in best)]
    headings = ["Row", SIZES, "Fusion", "matweld", "Bare GEMM", SPEED, "Over eager", "Over `torch.compile`"]
    return table([*headings, "Over the best peer", "Over max-autotune, stated"], [*lines, last], 3)


def duals(classes: dict[str, list[Result]]) -> str:
    lines = ([x.work.name, x.sizes, *timed(x.bench), *x.over_compilers()] for x in classes["Dual GEMMs"])
    return table(["Row", SIZES, "matweld", "Bare GEMM", SPEED, "Over eager", "Over `torch.compile`"], lines, 2)


def others(classes: dict[str, list[Result]]) -> str:
    def line(x: Result) -> list[object]:
        memory = x.peers["kernels"], f"{x.peers['scratch']:.1%}"
        return [x.work.name, x.sizes, f"`{x.work.op}`", *memory, *timed(x.bench), *x.over_compilers()]

    headings = ["Row", SIZES, "Fusion", "Kernels", "Scratch", "matweld", "Bare GEMM", SPEED]
    return table([*headings, "Over eager", "Over `torch.compile`"], map(line, classes["Other fusions"]), 3)


def small_m(classes: dict[str, list[Result]]) -> str:
    def line(x: Result) -> list[object]:
        moved = sum(tensor.nbytes for tensor in x.work.inputs("meta")) + 2 * x.work.m * x.work.n
        return [x.work.name, x.sizes, x.schedule, *timed(x.bench), f"{moved / x.bench['microseconds'] / 1e6:.2f}"]

    headings = ["Row", SIZES, "Schedule", "matweld", "cuBLAS", SPEED, "TB/s"]
    return table(headings, map(line, classes["Small M"]), 3)


def fp8(classes: dict[str, list[Result]]) -> str:
    def over_deepgemm(x: Result) -> float:
        return x.over_stated("deepgemm")

    lines = []
    for name, rows in classes.items():
        if name.startswith("FP8"):
            ordered = sorted(rows, key=lambda x: x.work.m)
            lines += [[x.sizes, x.schedule, *timed(x.bench), ratio(over_deepgemm(x))] for x in ordered]
            means = (f"**{mean(rows, speed)}**" for speed in (lambda x: x.speed, over_deepgemm))
            lines.append([f"**Mean{name.removeprefix('FP8')}**", "", "", "", *means])
    return table([SIZES, "Schedule", "matweld", "cuBLASLt", SPEED, "Over DeepGEMM, stated"], lines, 2)


def host(_: dict[str, list[Result]]) -> str:
    times = read("peers")["host"]
    return table([f"`{name}`" for name in times], [[f"{time:.1f}" for time in times.values()]], 0)


TABLES = summary, plain, power_limit, epilogues, duals, others, small_m, fp8, host


def chart(classes: dict[str, list[Result]]) -> Figure:
    figure = Figure((9, 4.6), layout="constrained")
    axes = figure.subplots()
    for y, rows in enumerate(classes.values()):
        speeds = [row.speed for row in rows]
        heights = [y + 0.1 * ((i + 1) % 3 - 1) for i in range(len(rows))]
        axes.scatter(speeds, heights, 22, [WIN if speed >= 1 else LOSS for speed in speeds], alpha=0.8, linewidths=0)
        axes.vlines(geometric_mean(speeds), y - 0.3, y + 0.3, "black")
    axes.set_xscale("log")
    ticks = [0.6, 0.8, 1, 1.25, 1.5, 2, 3, 4, 6]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.set_yticks(range(len(classes)), list(classes))
    axes.invert_yaxis()
    axes.axvline(1, color="grey", linewidth=1, zorder=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Speed over the bare cuBLAS GEMM's, which has no epilogue")
    axes.set_title(f"{read('rows')['card']}: a dot for each row, red where it is slower; a bar at the mean", size=11)
    return figure
