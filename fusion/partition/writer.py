"""Writes values as a formula, walking back through pointwise ops and views to tensors that are in memory."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass

from matweld.fusion import formula
from matweld.fusion.dtypes import BYTE_TYPES, HALF_TYPES, KERNEL_TYPES, READ_TYPES, DataType
from matweld.fusion.heads import Choose, Shuffle
from matweld.fusion.ir import Cast, Constant, Node, Pointwise, SizeConstant, Sum
from matweld.fusion.pointwise import POINTWISE
from matweld.fusion.space import Space, Use, arguments, is_transparent, size_of

WHOLE_POWERS = (2, 3, 4)  # constant exponents that become multiplications
MAX_FUSED = 200  # ops that follow one product in its kernel, and again ops on its other inputs
NOTHING = formula.Literal((-0.0).hex())  # stands for a product that is counted in the accumulator of another
_OF_HEADS = formula.Permute, formula.Select, formula.HeadSum


@dataclass(frozen=True)
class Computation:
    """A formula, with the tensors and scalars that it reads and the ops that it computes."""

    maths: formula.Formula
    reads: tuple[Use, ...]
    scalars: tuple[Node, ...]
    ops: frozenset[Node]

    @property
    def inputs(self) -> list[Node]:
        return [*(use.node for use in self.reads), *self.scalars]


def obstacle(node: Node) -> str | None:
    """Why a formula cannot compute a node."""
    if not isinstance(node, Pointwise | Cast) and not is_transparent(node):
        return "it is no pointwise op, product or reduction that a kernel takes"
    if node.dtype not in KERNEL_TYPES:
        return f"its result is {node.dtype.name}, and a kernel computes in Float"
    wide = [arg for arg in node.args if arg.dtype not in READ_TYPES and not arg.is_scalar]
    if wide and node.dtype is DataType.Bool:
        return f"it compares {wide[0].dtype.name} values, and a kernel computes in Float"
    return None


def literal_of(node: Node) -> formula.Literal | None:
    """The literal for a constant. A size has none: it is passed at run time, so that one kernel serves all sizes."""
    if isinstance(node, Constant) and not isinstance(node, SizeConstant):
        return formula.Literal(float(node.value).hex())
    return None


class Writer:
    """Writes one formula. `given` holds the terms for the kernel's accumulators.

    `members` are always computed, and `stored` nodes never. What follows a node in `rounded` sees it as in memory.

    If the space has a head, members may be sums over it, and any op may be a `Shuffle` or a `Choose` along it. A
    shuffle is handed on to its operands, until it becomes a `Permute` of a member or a read's map of columns.
    """

    def __init__(
        self,
        space: Space,
        given: Mapping[Node, formula.Term],
        members: Mapping[Node, object],
        stored: Callable[[Node], bool],
        max_side_ops: int = MAX_FUSED,
        rounded: Container[Node] = (),
    ) -> None:
        self.space, self.given, self.members, self.stored = space, given, members, stored
        self.terms: list[formula.Term] = []
        self.positions: dict[Use, int] = {}
        self.operands: dict[Use, list[Use]] = {}  # of the uses that the formula computes
        self.reads: list[Use] = []
        self.scalars: list[Node] = []
        self.side_ops_left, self.rounded = max_side_ops, rounded
        self.roundings: dict[Use, int] = {}

    def write(self, outputs: Sequence[Use], others: Sequence[Use] = ()) -> Computation:
        """The formula for `outputs`, then `others`. A store rounds to its dtype, so it does an output's final cast."""
        stores = [(self._operands(use) or [use])[0] if isinstance(use.node, Cast) else use for use in outputs]
        stack = [*stores, *others][::-1]
        while stack:
            use = stack.pop()
            if use in self.positions:
                continue
            operands = self._operands(use)
            if missing := [operand for operand in operands if operand not in self.positions]:
                stack += [use, *missing[::-1]]
            else:
                self.positions[use] = self._position(use, tuple(map(self._as_operand, operands)))
        results = [
            self.positions[x] if x is use else self._as_operand(x) for x, use in zip(stores, outputs, strict=True)
        ]
        results += map(self._as_operand, others)
        has_head = any(use.columns for use in self.reads) or any(isinstance(x, _OF_HEADS) for x in self.terms)
        head = size_of(self.space.head) if has_head else 0
        maths = formula.Formula(tuple(self.terms), tuple(results), head)
        ops = frozenset(use.node for use, operands in self.operands.items() if operands)
        return Computation(maths, tuple(self.reads), tuple(self.scalars), ops)

    def _as_operand(self, use: Use) -> int:
        is_computed = use.node in self.given or self.operands[use]
        rounds = use.node in self.rounded and use.node.dtype in HALF_TYPES and not self._is_permuted(use)
        if is_computed and rounds and use not in self.roundings:
            self.roundings[use] = self._add(formula.Round(use.node.dtype, self.positions[use]))
        return self.roundings.get(use, self.positions[use])

    def _operands(self, use: Use) -> list[Use]:
        node = use.node
        if use in self.operands:
            return self.operands[use]
        if self._is_permuted(use):
            self.operands[use] = [Use(node, use.axes)]
            return self.operands[use]
        if node in self.members:
            computed = node not in self.given
        else:
            moves = (
                isinstance(node, Shuffle | Choose) and node.dtype in KERNEL_TYPES and self.space.is_head(use.axes[-1])
            )
            is_op = moves or not obstacle(node)
            if use.columns or moves:  # a tensor that needs a copy in Float is not read through a map
                is_op &= all(arg.dtype in READ_TYPES or arg.is_scalar for arg in node.args)
            computed = self.side_ops_left > 0 and is_op and not (node.is_scalar or self.stored(node))
            self.side_ops_left -= computed
        self.operands[use] = (computed and arguments(use, self.space)) or []
        return self.operands[use]

    def _is_permuted(self, use: Use) -> bool:
        """Whether the use takes other columns of a value that the formula computes for a whole head."""
        is_whole = use.node.shape[-1:] == (len(use.columns),)
        return bool(use.columns) and is_whole and use.node in self.members

    def _position(self, use: Use, args: tuple[int, ...]) -> int:
        node = use.node
        if self._is_permuted(use):
            return self._add(formula.Permute(use.columns, args[0]))
        if node in self.given:
            return self._add(self.given[node])
        if literal := literal_of(node):
            return self._add(literal)
        if node.is_scalar:
            self.scalars.append(node)
            return self._add(formula.Scalar(len(self.scalars) - 1))
        if not args:
            self.reads.append(use)
            return self._add(formula.Read(len(self.reads) - 1, use.columns))
        if isinstance(node, Choose):
            which = tuple(node.which[c] for c in use.columns) if use.columns else node.which
            return self._add(formula.Select(which, args))
        if isinstance(node, Sum):
            summed = self._add(formula.Apply(POINTWISE["mul"], args)) if len(args) > 1 else args[0]
            return self._add(formula.HeadSum(summed))
        if isinstance(node, Pointwise):
            return self._apply(node, args)
        keeps_bytes = node.dtype in HALF_TYPES and node.args[0].dtype in BYTE_TYPES and not node.args[0].is_scalar
        if isinstance(node, Cast) and node.dtype is not DataType.Float and not keeps_bytes:
            return self._add(formula.Round(node.dtype, args[0]))
        return args[0]

    def _apply(self, node: Pointwise, args: tuple[int, ...]) -> int:
        # A product that is rounded to 16 bits next cannot become a part of an FMA.
        is_exact = node in self.rounded and (node.dtype is DataType.Float or node.op.name not in ("mul", "square"))
        last = self.terms[args[-1]]
        if node.op.name == "pow" and isinstance(last, formula.Literal) and last.value in WHOLE_POWERS:
            power = args[0]
            for _ in range(int(last.value) - 1):
                power = self._add(formula.Apply(POINTWISE["mul"], (power, args[0])))
            return power
        if node.op.name == "add" and node.dtype is DataType.Bool:
            return self._add(formula.Apply(POINTWISE["logical_or"], args))
        if node.op.name in ("add", "mul"):
            for absent, other in args, args[::-1]:
                if self.terms[absent] is NOTHING:
                    return other if node.op.name == "add" else absent
        return self._add(formula.Apply(node.op.correctly_rounded if is_exact else node.op, args))

    def _add(self, term: formula.Term) -> int:
        self.terms.append(term)
        return len(self.terms) - 1
