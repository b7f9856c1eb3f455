"""What the partitioner must know of row passes before it has placed the GEMMs around them."""

from matweld.fusion.dtypes import DataType
from matweld.fusion.heads import MAX_HEAD, MAX_ROW
from matweld.fusion.ir import Cast, Node, Pointwise, Sum
from matweld.fusion.partition.row_frames import (
    is_along_rows,
    is_elementwise,
    is_move,
    is_sum,
    is_transposing_copy,
    size,
)
from matweld.fusion.space import is_transparent
from matweld.fusion.users import Users, followers, readers


class RowOps:
    """The sums and shuffles that are worth a row pass if no GEMM takes them, and the values that follow those.

    A norm is a sum along a row that is broadcast back onto the values that it was made from.
    """

    def __init__(self, ops: list[Node], users: Users, is_training: bool) -> None:
        self.users = users
        self.after_product: set[Node] = set()
        self.norms: set[Node] = set()
        self.apart: set[Node] = set()  # the ops of long norms: a pass reads the row anyway, so no epilogue gains
        self.stored: set[Node] = set()  # the values that a GEMM reads from memory, since a pass computes them
        self.followers: dict[Node, int] = {}  # of the ops that no GEMM took, with the size of the largest such sum
        # A sum down the rows has a pass of its own only in training, where it is a bias's or a weight's gradient.
        sums = [node for node in ops if is_sum(node) and (is_along_rows(node) or (is_training and _is_down(node)))]
        self.seeds = [*filter(is_move, ops), *sums]
        for node in ops:
            if node.is_product or self.after_product.intersection(node.args):
                self.after_product.add(node)
        for node in sums:
            if isinstance(node, Sum) and node.axes == (len(node.shape),) and (parts := self._norm(node)):
                self.norms.add(node)
                if MAX_HEAD < node.args[0].shape[-1] <= MAX_ROW:
                    self.apart |= parts
        statistics = (node for node in sums if is_along_rows(node) and any(readers(node, self.users)))
        self._summed = {source for node in statistics for source in self._terms(node.args[0])[1]}

    def note(self, node: Node, follows_finished_sum: bool) -> None:
        """Takes note of a node that is in no region."""
        if not self.seeds:
            return
        earlier = [self.followers[arg] for arg in node.args if arg in self.followers]
        if node in self.seeds:
            self.followers[node] = size(node) if isinstance(node, Sum) else 0
        elif not is_elementwise(node):
            return
        elif earlier or follows_finished_sum:
            self.followers[node] = max(earlier, default=-1)
        if is_transparent(node) and not is_transposing_copy(node):
            return
        largest, is_operand = self.followers.get(node, -1), any(x and x.is_product for x in readers(node, self.users))
        if is_operand and largest < 0 and not self._summed.isdisjoint(self._terms(_uncast(node))[1]):
            # The pass that sums a tensor stores this too, which saves a prologue or a copy.
            self.followers[node] = largest = 0
        if is_transparent(node) and earlier:
            return  # its operand is stored in this layout
        if size(node) <= largest or (is_operand and largest >= 0):
            self.stored.add(node)

    def _norm(self, node: Sum) -> set[Node]:
        """The ops that widen, square and scale the row for a sum that is broadcast back onto it, or else none."""
        parts, sources = self._terms(node.args[0])
        later, is_norm = followers(node, self.users, is_elementwise), False
        for arg in {arg for x in later for arg in x.args if size(arg) == size(node.args[0])} - later - {node}:
            own, others = self._terms(arg)
            if sources & others:
                parts, is_norm = parts | own, True
        return parts | {node} if is_norm else set()

    def _terms(self, node: Node) -> tuple[set[Node], set[Node]]:
        """The cheap ops that lead to the node, and the tensors of its size that those start from."""
        ops, sources, pending = set[Node](), set[Node](), [node]
        for value in pending:
            args = {arg for arg in value.args if not arg.is_scalar and size(arg) == size(node)}
            is_factor = isinstance(value, Pointwise) and value.op.name in ("mul", "square")
            is_widened = isinstance(value, Cast) and value.dtype is DataType.Float
            is_cheap = is_transparent(value) or is_widened or (is_factor and len(args & self.after_product) < 2)
            if not (args and is_cheap and is_elementwise(value)):
                sources.add(value)
            elif value not in ops:
                pending += args
                ops.add(value)
        return ops, sources


def _uncast(node: Node) -> Node:
    return node.args[0] if isinstance(node, Cast) else node


def _is_down(node: Node) -> bool:
    return isinstance(node, Sum) and 0 in node.axes
