"""Rewrites the marked tables of the README and docs/benchmarks.md, and the chart, from results/. Needs no GPU."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import geometric_mean

import model_tables
import row_tables
from measuring import HERE, read, table
from model_tables import card, layer_rows, model_rows
from row_tables import Result
from turns import Row

README, PAGE = HERE.parent / "README.md", HERE.parent / "docs/benchmarks.md"
COMPILE = "`torch.compile`"
Classes, Speed = dict[str, list[Result]], Callable[[Result], float]


def headlines(classes: Classes) -> Iterator[list[str]]:
    def line(what: str, peer: str, speeds: list[float], rows: list[Row]) -> list[str]:
        cards = ", ".join(sorted(set(map(card, rows))))
        return [what.format(len(speeds)), peer, cards, f"{geometric_mean(speeds):.2f}", f"{min(speeds):.2f}"]

    def compiled(what: str, rows: list[Row]) -> list[str]:
        return line(what, COMPILE, [row["speed"] for row in rows], rows)

    def single(what: str, peer: str, name: str, speed: Speed = lambda x: x.speed, run: str = "rows") -> list[str]:
        speeds = [speed(x) for own, rows in classes.items() if own.startswith(name) for x in rows]
        return line(what, peer, speeds, [read(run)])

    yield compiled("{} whole models, forward", model_rows("forward"))
    yield compiled("{} whole models, training", model_rows("training"))
    rows = [row for row in read("models") if row["name"].startswith(("llama", "qwen"))]
    speeds = [row["inductor"]["bare_milliseconds"] / row["matweld"]["milliseconds"] for row in rows]
    yield line("The Llamas and Qwens of those, both passes", "Their bare GEMMs and attention", speeds, rows)
    for what, group in ("{} expert layers", "experts"), ("{} language models' heads with cross-entropy", "loss"):
        yield compiled(f"{what}, forward", layer_rows(group, "forward"))
        yield compiled("The same, with backward", layer_rows(group, "training"))
    rows = read("nvfuser")
    yield line(
        "{} problems of nvFuser's matmul benchmark", "cuBLAS", [x["cublas"] / x["microseconds"] for x in rows], rows
    )
    yield single("{} plain GEMMs, 1024 to 14336 a side", "cuBLAS", "Plain")
    yield single("{} epilogues", "The bare cuBLAS GEMM", "Epilogues")
    yield single("The same", f"The best of eager, {COMPILE} and cuBLASLt", "Epilogues", Result.over_best_peer, "peers")
    yield single("The same", "max-autotune's stated times", "Epilogues", Result.over_max_autotune, "back_to_back")
    yield single("{} SwiGLUs", "One bare cuBLAS GEMM over both weights", "Dual")
    yield single(
        "{} prologues, reductions, LoRAs and batched matmuls",
        COMPILE,
        "Other",
        lambda x: x.peers["speeds"]["torch.compile"],
        "peers",
    )
    yield single("{} small-M (decode) GEMMs in bf16, with an M of 1 to 128", "cuBLAS", "Small")
    yield single("{} FP8 GEMMs with block scales, with an M of 1 to 4096", "cuBLASLt", "FP8")


def filled(path: Path, tables: dict[str, str]) -> str:
    """A table stands under a comment that names it."""
    text = path.read_text()
    for name, rows in tables.items():
        before, after = text.split(marker := f"<!-- {name} -->\n")
        text = before + marker + rows + re.sub(r"\A(\|.*\n)*", "", after)
    return text


def pages() -> dict[Path, str]:
    classes = row_tables.results()
    tables = {make.__name__: make(classes) for make in row_tables.TABLES}
    tables |= {make.__name__: make() for make in model_tables.TABLES}
    figures = table(["What", "Speed over", "Card", "Geometric mean", "Worst"], headlines(classes), 3)
    return {PAGE: filled(PAGE, tables), README: filled(README, {"headlines": figures})}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
    row_tables.chart(row_tables.results()).savefig(PAGE.with_suffix(".png"), dpi=110)
