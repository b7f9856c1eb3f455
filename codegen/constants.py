"""The constants that a kernel names."""

from collections.abc import Mapping, Sequence

from matweld.codegen.expr import Named
from matweld.codegen.ir import Statement, expressions


def named_constants(body: Sequence[Statement]) -> list[Named]:
    """Lists the named constants in the order of their first use."""
    found: dict[str, Named] = {}
    for node in (node for node in expressions(body) if isinstance(node, Named)):
        if found.setdefault(node.name, node).value != node.value:
            raise ValueError(f"the constant {node.name} has two values in one kernel; give one of them another name")
    return list(found.values())


def prefix_constants(bodies: Mapping[str, Sequence[Statement]]) -> None:
    """A constant whose value differs among these bodies gets each body's prefix before its name."""
    found = {x: prefix for prefix, body in bodies.items() for x in expressions(body) if isinstance(x, Named)}
    values = {x.name: x.value for x in found}
    differing = {x.name for x in found if x.value != values[x.name]}
    for node, prefix in found.items():
        if node.name in differing:
            node.name = prefix + node.name
