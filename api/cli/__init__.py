"""The `matweld` command."""

import sys
import warnings

import typer

from matweld.cli.conflicts import access, banks
from matweld.cli.running import check, demo, run
from matweld.cli.selftesting import selftest
from matweld.cli.showing import explain, print_
from matweld.cli.timing import bench
from matweld.cli.tuning import tune
from matweld.fusion.errors import MatweldError

app = typer.Typer(
    help="Compile a matmul and its epilogue into one GPU kernel.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in (run, print_, explain, banks, access, check, bench, tune, selftest, demo):
    app.command(_command.__name__.rstrip("_"))(_command)


def main() -> None:
    warnings.formatwarning = lambda message, category, *_, **__: f"{category.__name__}: {message}\n"
    try:
        app()
    except MatweldError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        sys.exit(2)
