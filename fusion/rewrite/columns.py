"""Turns the slices and concatenations within a head into ops on whole heads, with `Shuffle` and `Choose`.

A concatenation says which column of which part each of its columns is. That map passes up through pointwise ops and
views, until it meets a value that is as wide as the head, or a tensor in memory. There it becomes a `Shuffle`.
"""

import math
from typing import NamedTuple

import numpy as np

from matweld.fusion.dtypes import FLOAT_TYPES, KERNEL_TYPES
from matweld.fusion.grouped import Concat
from matweld.fusion.heads import MAX_HEAD, Choose, Shuffle, SliceScatter
from matweld.fusion.ir import DYNAMIC, Alias, Arrange, Cast, Graph, Node, Pointwise, Reshape, Shape, Slice, Stored, View
from matweld.fusion.rewrite.copier import Copier
from matweld.fusion.users import users_of

MAX_DEPTH = 48  # of the ops between a concatenation and the values that it is made of


class _Map(NamedTuple):
    """For each column of a head, an element of a node's last `rank` axes, counted in row-major order.

    Only the columns that are `used` reach the result. The others repeat those, so that a table is read in one way.
    """

    rank: int
    places: tuple[int, ...]
    used: tuple[bool, ...]

    def through(self, places: np.ndarray, rank: int | None = None) -> "_Map":
        """The map into an operand, given the operand's place for each of the node's elements."""
        return _Map(self.rank if rank is None else rank, tuple(places.ravel()[list(self.places)].tolist()), self.used)


def _split(shape: Shape, rank: int) -> tuple[Shape, Shape]:
    """The axes before the last `rank`, and those last ones, with ones for any that the shape lacks."""
    shape = (1,) * (rank - len(shape)) + shape
    return shape[: len(shape) - rank], shape[len(shape) - rank :]


def _places(shape: Shape) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape)


def _exchange(columns: _Map) -> tuple[int, ...]:
    """Completes the used columns to an exchange, so that both halves of a rotation take the same shuffle."""
    pairs = [(column, place) for column, place in enumerate(columns.places) if columns.used[column]]
    known = {place: column for column, place in pairs} | dict(pairs)
    return tuple(known.get(column, column) for column in range(len(columns.places)))


def _parts(node: Concat | SliceScatter) -> list[slice]:
    """Where each operand lies along the node's axis. An earlier one hides a later one."""
    if isinstance(node, SliceScatter):
        return [node.part, slice(0, node.size)]
    if node.interleaved:
        return [node.part(number) for number in range(len(node.args))]
    ends = np.cumsum([part.shape[node.axis] for part in node.args]).tolist()
    return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]


class ColumnRewriter(Copier):
    """`cat([-x[..., h:], x[..., :h]], -1)` becomes `choose(-shuffle(x), shuffle(x))`.

    A concatenation stays unless it is made of slices of whole heads, and stays if a GEMM can store its parts in place.
    """

    def __init__(self, old: Graph, inputs: list[Node]) -> None:
        super().__init__(old, inputs)
        self.users = users_of(old)
        self.product: dict[Node, Node] = {}  # a product of which a new node is an elementwise function
        self.is_plain: dict[Node, bool] = {}  # whether only products and tensors in memory go into such a function
        self.after_product: set[Node] = set()
        self.twins: dict[tuple[object, ...], Node] = {}
        self.widened: dict[tuple[Node, _Map], Node] = {}  # for the present concatenation, as are the next two
        self.leaves: list[tuple[Node, int]] = []  # where its map has stopped, with the widths
        self.elements = 0

    def _add(self, node: Node, name: str) -> Node:
        super()._add(node, name)
        later = [arg for arg in node.args if arg in self.after_product]
        if node.is_product:
            self.product[node], self.is_plain[node] = node, True
        elif isinstance(node, Pointwise | Cast | Alias) and (found := [x for x in later if x in self.product]):
            self.product[node] = self.product[found[0]]
            self.is_plain[node] = all(self.is_plain.get(arg) for arg in later)
        if later or node.is_product:
            self.after_product.add(node)
        return node

    def _rewrite(self, node: Node) -> Node:
        if isinstance(node, Pointwise) and node.shape[-1:] == (2,):
            return self._add(node.with_args([self._repeated(self.new[arg], node) for arg in node.args]), node.name)
        copy = super()._rewrite(node)
        if not isinstance(node, Concat | SliceScatter) or node.dtype not in FLOAT_TYPES or 0 in copy.shape:
            return copy
        assert isinstance(copy, Concat | SliceScatter)
        is_stack = len(range(copy.shape[node.axis])[_parts(copy)[0]]) == 1
        is_pairs = is_stack and node.axis > 1 and copy.shape[node.axis :] == (2,)
        rank = 2 if is_pairs else len(copy.shape) - node.axis  # a head has two axes if pairs or halves have their own
        rows, head = _split(copy.shape, rank)
        width = math.prod(head)
        if not rows or width > MAX_HEAD or rank > 2 or (rank == 2 and not is_stack):
            return copy
        self.widened, self.leaves, self.elements = {}, [], math.prod(copy.shape)
        result = self._joined(copy, _Map(rank, tuple(range(width)), (True,) * width), MAX_DEPTH, is_root=True)
        if not self._pays(node, width) or result.shape != (*rows, width):
            return copy
        result = self._reshaped(result, copy.shape)
        result.name = node.name
        return result

    def _repeated(self, arg: Node, user: Node) -> Node:
        """One value of each pair of a head, which `user` broadcasts to both, becomes a shuffle."""
        if len(arg.shape) < 3 or arg.shape != (*user.shape[:-1], 1) or not 2 < 2 * arg.shape[-2] <= MAX_HEAD:
            return arg
        self.widened, self.leaves, self.elements = {}, [], math.prod(user.shape)
        width = 2 * arg.shape[-2]
        result = self._widen(arg, _Map(2, tuple(column // 2 for column in range(width)), (True,) * width), MAX_DEPTH)
        is_of_heads = all(own == width and leaf.dtype in FLOAT_TYPES for leaf, own in self.leaves)
        return self._reshaped(result, user.shape) if is_of_heads and result.shape == (*user.shape[:-2], width) else arg

    def _pays(self, node: Concat | SliceScatter, width: int) -> bool:
        """Whether the leaves are whole heads and tables, and the node is not what a kernel stores in place."""
        if any(leaf.dtype not in KERNEL_TYPES for leaf, _ in self.leaves):
            return False
        large = [(leaf, own) for leaf, own in self.leaves if own > 1 and self._has_all_rows(leaf, own, width)]
        heads = [leaf for leaf, own in large if own == width]
        if not heads or any(own != width and leaf in self.product for leaf, own in large):
            return False
        is_halves = isinstance(node, Concat) and len(node.args) == 2 and node.has_equal_parts
        if is_halves and len(heads) < len(large) and self.after_product.isdisjoint(heads):
            return False  # these are a gate's two gradients, which a pointwise kernel stores in place
        is_all_of_n = all(
            self.is_plain.get(x) and self.product[x].shape[-1:] == x.shape[-1:] == (width,) for x in heads
        )
        return not (is_halves and is_all_of_n) or self._is_computed_with(node)

    def _is_computed_with(self, node: Node) -> bool:
        users = filter(None, self.users[node])
        return any(
            self._is_computed_with(x) if isinstance(x, Alias) else isinstance(x, Pointwise | Cast) for x in users
        )

    def _has_all_rows(self, node: Node, own: int, width: int) -> bool:
        return math.prod(node.shape) * width == self.elements * own

    def _widen(self, node: Node, columns: _Map, depth: int) -> Node:
        """A node whose last axis has the elements that `columns` picks, or has size 1 if those are all the same."""
        if (node, columns) not in self.widened:
            own, width = math.prod(_split(node.shape, columns.rank)[1]), len(columns.places)
            passed = self._passed(node, columns, depth - 1) if depth and own < width else None
            self.widened[node, columns] = passed or self._leaf(node, columns)
        return self.widened[node, columns]

    def _leaf(self, node: Node, columns: _Map) -> Node:
        if node.is_scalar:
            return node
        (rows, head), width = _split(node.shape, columns.rank), len(columns.places)
        own = math.prod(head)
        self.leaves.append((node, own))
        flat = self._reshaped(node, (*rows, own))
        is_head = own == width and self._has_all_rows(node, own, width)
        places = _exchange(columns) if is_head else columns.places
        if own == 1 or (own == width and places == tuple(range(width))):
            return flat
        return self._once(Shuffle(node.dtype, (flat,), places), node, places)

    def _passed(self, node: Node, columns: _Map, depth: int) -> Node | None:
        """The widened node in terms of its widened operands, or None if the map stops here."""
        rank = columns.rank
        rows, head = _split(node.shape, rank)
        if node.is_scalar or node.dtype not in KERNEL_TYPES or len(node.shape) < rank or isinstance(node, Stored):
            return None
        if isinstance(node, Slice) and node.axis >= len(rows):
            whole = _split(node.args[0].shape, rank)[1]
            if math.prod(whole) > len(columns.places):
                return None
            taken = _places(whole)[(slice(None),) * (node.axis - len(rows)) + (node.part,)]
            return self._widen(node.args[0], columns.through(taken), depth)
        if isinstance(node, Reshape | View | Arrange):
            return self._viewed(node, columns, depth)
        if isinstance(node, Concat | SliceScatter) and node.axis >= len(rows):
            return self._joined(node, columns, depth)
        if isinstance(node, Shuffle):
            whole = _split(node.args[0].shape, rank)[1]
            return self._widen(node.args[0], columns.through(_places(whole)[..., list(node.columns)]), depth)
        if not isinstance(node, Pointwise | Cast | Choose) or math.prod(head) == 1:
            return None
        maps = [columns.through(np.broadcast_to(_places(_split(x.shape, rank)[1]), head)) for x in node.args]
        if isinstance(node, Choose):
            return self._chosen(node, columns.through(np.broadcast_to(node.which, head)), maps, depth)
        args = [self._widen(arg, own, depth) for arg, own in zip(node.args, maps, strict=True)]
        return self._once(node.with_args(args), node)

    def _viewed(self, node: Reshape | View | Arrange, columns: _Map, depth: int) -> Node | None:
        (arg,), (rows, head) = node.args, _split(node.shape, columns.rank)
        if isinstance(node, Arrange):
            return self._widen(arg, columns, depth)
        if isinstance(node, Reshape):
            ranks = [x for x in range(1, len(arg.shape) + 1) if math.prod(arg.shape[-x:]) == math.prod(head)]
            if not ranks:
                return None
            rank = next((x for x in ranks if arg.shape[:-x] == rows), ranks[0])
            inner = self._widen(arg, columns._replace(rank=rank), depth)
            return self._reshaped(inner, (*rows, inner.shape[-1]))
        outer, own = node.axes[: len(rows)], [axis for axis in node.axes[len(rows) :] if axis is not None]
        if not own or sorted(own) != list(range(len(arg.shape) - len(own), len(arg.shape))):
            return None
        kept = tuple(1 if axis is None else arg.shape[axis] for axis in node.axes[len(rows) :])
        places = _places(arg.shape[-len(own) :]).transpose(np.argsort(np.argsort(own))).reshape(kept)
        inner = self._widen(arg, columns.through(np.broadcast_to(places, head), len(own)), depth)
        axes, sizes = (*outer, len(inner.shape) - 1), (*node.sizes[: len(rows)], DYNAMIC)
        return self._once(View(node.dtype, (inner,), axes, sizes), node)

    def _joined(self, node: Concat | SliceScatter, columns: _Map, depth: int, is_root: bool = False) -> Node:
        rows, head = _split(node.shape, columns.rank)
        axis, size = node.axis - len(rows), node.shape[node.axis]
        owners, maps = np.zeros(size, int), list[_Map]()
        for number, (arg, part) in reversed(list(enumerate(zip(node.args, _parts(node), strict=True)))):
            owners[part], step = number, part.step or 1
            own = head if arg.is_scalar else _split(arg.shape, columns.rank)[1]
            along = (np.arange(size) // step - part.start // step) % own[axis]
            maps.insert(0, columns.through(_places(own).take(along, axis)))
        which = np.broadcast_to(owners.reshape(-1, *(1,) * (len(head) - axis - 1)), head)
        return self._chosen(node, columns.through(which), maps, depth, is_root)

    def _chosen(self, node: Node, which: _Map, maps: list[_Map], depth: int, is_root: bool = False) -> Node:
        """Chooses among the node's widened operands. The places of `which` are the operands' numbers."""
        options: dict[int, Node] = {}
        for number, (arg, own) in enumerate(zip(node.args, maps, strict=True)):
            used = tuple(is_used and x == number for x, is_used in zip(which.places, which.used, strict=True))
            if any(used):
                options[number] = self._widen(arg, own._replace(used=used), depth)
        args = list(dict.fromkeys(options.values()))
        numbers = tuple(args.index(options[x]) if x in options else 0 for x in which.places)
        choice = Choose(node.dtype, tuple(args), numbers)
        if is_root:
            return self._add(choice, f"{node.name}_heads")
        rows, result = _split(node.shape, which.rank)[0], self._once(choice, node, numbers)
        if result.shape[:-1] != rows:
            axes = (*[None] * (len(rows) + 1 - len(result.shape)), *range(len(result.shape)))
            return self._once(View(node.dtype, (result,), axes, (*rows, DYNAMIC)), node)
        return result

    def _reshaped(self, node: Node, shape: Shape) -> Node:
        if isinstance(node, Reshape) and node.args[0].shape == shape:
            return node.args[0]
        return node if node.shape == shape else self._once(Reshape(node.dtype, (node,), shape), node, shape)

    def _once(self, twin: Node, like: Node, *details: object) -> Node:
        """Adds a node that stands for `like`, unless it is there already."""
        key = type(twin), like, twin.args, *details
        if key not in self.twins:
            if isinstance(twin, Choose):
                twin.origin, twin.source_line = like.origin, like.source_line
            self.twins[key] = self._add(twin, f"{like.name}_{len(self.twins)}")
        return self.twins[key]
