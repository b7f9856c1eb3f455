"""The tables of whole models and of layers, from the rows that models.py and layers.py saved."""

from collections.abc import Callable
from statistics import geometric_mean

from layers import read_layers
from measuring import HERE, read, table
from turns import BACKENDS, Row

PASSES = "forward", "training"
GROUPS = {name: layer.group for name, layer in read_layers(HERE / "layers.csv").items()}


def model_rows(kind: str) -> list[Row]:
    return [row for row in read("models") if row["pass"] == kind]


def layer_rows(group: str, kind: str) -> list[Row]:
    """Those that count towards a mean, which have both passes."""
    rows = read("layers")
    trained = {row["name"] for row in rows if row["pass"] == "training" and GROUPS[row["name"]] == group}
    return [row for row in rows if row["name"] in trained and row["pass"] == kind]


def milliseconds(time: float) -> str:
    return f"{time:.{3 if time < 0.5 else 2 if time < 10 else 1}f}"


def models() -> str:
    def line(row: Row) -> list[str]:
        def both(key: str, form: Callable[[float], str]) -> str:
            return " / ".join(form(row[backend][key]) for backend in BACKENDS)

        eager, whole = row["matweld"].get("eager_error"), "{:.0f}".format
        errors = f"{both('relative_error', '{:.1%}'.format)}; {eager:.1%}" if eager else ""
        bare, host = milliseconds(row["inductor"]["bare_milliseconds"]), both("host_milliseconds", "{:.1f}".format)
        figures = both("milliseconds", milliseconds), f"{row['speed']:.2f}", bare, host, both("peak_mib", whole)
        return [row["name"], row["pass"].capitalize(), card(row), *figures, both("cold_seconds", whole), errors]

    headings = ["Model", "Pass", "Card", "Milliseconds", "Speed", "Bare", "Host", "Peak MiB", "Cold compile, s"]
    rows = sorted(read("models"), key=lambda row: (row["name"], row["pass"]))
    return table([*headings, "Error against float32; eager's"], map(line, rows), 3)


def card(row: Row) -> str:
    """The model of card, such as H100."""
    return row.get("matweld", row)["card"].split()[1]


def _layers(group: str) -> str:
    saved = {(row["name"], row["pass"]): row for row in read("layers")}

    def line(name: str) -> list[str]:
        rows = [saved[name, kind] for kind in PASSES if (name, kind) in saved]
        times = (" / ".join(milliseconds(row["milliseconds"][who]) for row in rows) for who in (*BACKENDS, "bare"))
        peaks = (" / ".join(f"{row['peak_mib'][who]:.0f}" for row in rows) for who in BACKENDS)
        return [name, *times, " / ".join(f"{row['speed']:.2f}" for row in rows), *peaks]

    counted = [row["name"] for row in layer_rows(group, "forward")]
    others = [name for name, own in GROUPS.items() if own.endswith(group) and name not in counted]
    means = " / ".join(f"{geometric_mean(row['speed'] for row in layer_rows(group, kind)):.2f}" for kind in PASSES)
    lines = [*map(line, counted), ["Mean", "", "", "", f"**{means}**", "", ""], *map(line, others)]
    headings = ["Row", "matweld", "`torch.compile`", "Bare", "Speed over `torch.compile`", "Peak MiB: matweld"]
    return table([*headings, "`torch.compile`"], lines)


def experts() -> str:
    return _layers("experts")


def losses() -> str:
    return _layers("loss")


TABLES = models, experts, losses
