"""The graph's edges from a value to its users, and the walks along them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from matweld.fusion.ir import Graph, Node
from matweld.fusion.space import is_transparent

Users = Mapping[Node, Sequence[Node | None]]


def users_of(graph: Graph) -> dict[Node, list[Node | None]]:
    """Each node's users, once for each time that it is an operand, and None for each time that it is an output."""
    users: dict[Node, list[Node | None]] = defaultdict(list)
    for node in graph.ops():
        for arg in node.args:
            users[arg].append(node)
    for node in graph.outputs:
        users[node].append(None)
    return users


def readers(node: Node, users: Users) -> Iterator[Node | None]:
    """The users of the node and of its permutes, broadcasts and reshapes, but for those views themselves."""
    for user in users[node]:
        yield from readers(user, users) if user and is_transparent(user) else [user]


def followers(node: Node, users: Users, passes: Callable[[Node], bool]) -> set[Node]:
    """The values that are made of the node by ops that all pass the test."""
    found, stack = set[Node](), [node]
    while stack:
        later = {x for x in users[stack.pop()] if x and passes(x)} - found
        stack += later
        found |= later
    return found
