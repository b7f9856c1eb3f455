"""An argument's tensor map, and the coordinates by which TMA finds a box in it."""

from collections.abc import Sequence

from matweld.codegen.expr import Expr, Var, named
from matweld.codegen.launch import RAGGED_WINDOW, MapParam
from matweld.scheduler.arguments import Argument
from matweld.scheduler.context import Context


def tensor_map(context: Context, argument: Argument, box: tuple[int, int], swizzle: int, **options: bool) -> Expr:
    """Makes it a parameter of the kernel. The `options` are fields of `MapParam`."""
    access, var = argument.access, Var(f"{argument.name}_map", "TensorMap")
    assert access.inner is not None
    param = MapParam(var, context.positions[argument], access.inner, box, swizzle, access.batch, **options)
    return context.code.param(param).var


def map_coordinates(argument: Argument, row: Expr, column: Expr, batch: Sequence[Expr]) -> list[Expr]:
    """An element's coordinates, in the order of the argument's tensor map."""
    access = argument.access
    return [*((column, row) if access.inner else (row, column)), *(batch[axis] for axis in access.batch)]


def ragged_coordinates(at: Sequence[Expr], end: Expr) -> list[Expr]:
    """A box's coordinates in a ragged map, in which the lines from `end` on do not exist."""
    (along, line), window = at, named("WINDOW", RAGGED_WINDOW, "the lines of a ragged tensor map")
    return [along, window - end + line, end, window]
