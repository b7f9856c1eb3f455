"""Finds the variables that nothing reads. A warp role is handed a whole work tile, and may need only some of it."""

from collections.abc import Sequence

from matweld.codegen.expr import Expr
from matweld.codegen.ir import Let, Statement, own_expressions, walk


def unused_lets(body: Sequence[Statement]) -> set[Statement]:
    read, unused = set[Expr](), set[Statement]()
    for statement in reversed(list(walk(body))):  # a variable is declared before all its uses
        if isinstance(statement, Let) and statement.var not in read:
            unused.add(statement)
        else:
            for expr in [statement.value] if isinstance(statement, Let) else own_expressions(statement):
                read.update(expr.walk())
    return unused
