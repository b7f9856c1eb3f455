"""Random graphs with their inputs, and for each element of a result the interval in which it must lie.

The intervals come from plain PyTorch in float64. Inputs are small integers, so most intervals are single points. One
widens only where an op is inexact, or where a value has a 16-bit dtype that a kernel may or may not round it to.
"""

import contextlib
import functools
import math
import operator
from dataclasses import dataclass
from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from helpers import SMALL_CARD
from hypothesis import strategies as st

import matweld
from matweld import DataType, FusionDefinition, MatmulParams, ScheduleError

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32)
SMALL = (8, 16, 24, 1, 2, 3, 6, 12, 17, 40, 65, 72)
LARGE = (*SMALL, 64, 128, 130, 192, 256, 264, 301, 384)
NUMBERS = (2.0, 0.5, -1.0, 3, 0.25, 0.0, -1.5)
LARGEST = 2**15  # nothing overflows in Half
SLACK = 2.0**-15  # of an inexact op in fp32, relative to its terms
PARAMS = {
    "swap_ab": (True, False),
    "fuse_prologue": (True, True, False),
    "pingpong": (True, False),
    "cluster": ((2, 1), (1, 2), (2, 2), (1, 1)),
    "cta_tile": ((64, 64, 64), (64, 24, 32), (128, 64, 32), (64, 8, 64), (128, 128, 64)),
    "persistent": (True, False),
    "smem_epilogue": (True, False),
}


def cases(salt=None, **options):
    """Hypothesis makes each choice, and can shrink it. With a `salt` it draws only a seed, for more varied graphs."""
    seeded = st.integers(0, 2**32).map(lambda seed: Random(f"{salt} {seed}"))
    return (st.randoms() if salt is None else seeded).map(lambda random: Case(random, **options))


def rounded(x, dtype):
    return x.float().to(dtype).double()


def hull(bounds, dtype):
    """With or without rounding to `dtype`."""
    low, high = bounds
    return low.minimum(rounded(low, dtype)), high.maximum(rounded(high, dtype))


def as_tf32(bounds):
    """Half has the same precision, and `LARGEST` keeps values in its range."""
    low, high = bounds
    return tuple(x + sign * (x != rounded(x, torch.half)) * x.abs() / 1024 for x, sign in ((low, -1), (high, 1)))


def magnitude(bounds):
    return torch.maximum(-bounds[0], bounds[1])


def grain(bounds):
    """The largest power of two, up to 1, of which all values are multiples. 0 if there is no such grid."""
    is_known = torch.equal(*bounds)
    return next((2.0**-bits for bits in range(9) if is_known and not (bounds[0] * 2**bits).frac().any()), 0.0)


def summed(low, high, terms, unit):
    """Multiples of `unit` add up exactly in any order, while the sum of their magnitudes, `terms`, is small."""
    slack = terms * SLACK * (terms >= unit * 2**22)
    return low - slack, high + slack


def rising(function):
    return lambda *args: tuple(function(*ends) for ends in zip(*args, strict=True))


def smooth(function):
    """For a slope of at most 1.2."""

    def bounds(x):
        middle = function((x[0] + x[1]) / 2)
        radius = 0.6 * (x[1] - x[0]) + middle.abs() * SLACK + 1e-6
        return middle - radius, middle + radius

    return bounds


def neg(x):
    return -x[1], -x[0]


def add(x, y):
    return summed(x[0] + y[0], x[1] + y[1], magnitude(x) + magnitude(y), min(grain(x), grain(y)))


def mul(x, y):
    """A sum of this may become a product in TF32."""
    corners = [a * b for a in as_tf32(x) for b in as_tf32(y)]
    return functools.reduce(torch.minimum, corners), functools.reduce(torch.maximum, corners)


def less(x, y):
    return (x[1] < y[0]).double(), (x[0] < y[1]).double()


def at_least(x, y):
    return tuple(1 - end for end in less(x, y)[::-1])


def where(condition, x, y):
    either = x[0].minimum(y[0]), x[1].maximum(y[1])
    is_known = condition[0] == condition[1]
    return tuple(torch.where(condition[0] > 0, x[i], y[i]).where(is_known, either[i]) for i in range(2))


def bilinear(function):
    def bounds(x, y):
        x, y = as_tf32(x), as_tf32(y)
        middles = [(low + high) / 2 for low, high in (x, y)]
        middle, terms = function(*middles), function(magnitude(x), magnitude(y))
        radius = terms - function(*(end.abs() for end in middles))
        return summed(middle - radius, middle + radius, terms, grain(x) * grain(y))

    return bounds


def grouped_mm(a, b, ends):
    """Every group's whole product, with masks for what belongs to the group."""
    size = b.shape[1] if a.ndim == 3 else a.shape[3 - b.ndim]
    inside = (torch.arange(size) < ends[:, None]) & (torch.arange(size) >= F.pad(ends, (1, 0))[:-1, None])
    if b.ndim == 3:
        return ((a @ b) * inside[:, :, None]).sum(0)
    return ((a @ b) * inside[:, None]).sum(0) if a.ndim == 3 else (a * inside[:, None]) @ b


# By their names in `fd.ops`: the op in PyTorch, and on intervals.
UNARY = {
    "relu": (torch.relu, rising(torch.relu)),
    "neg": (torch.neg, neg),
    "abs": (torch.abs, lambda x: (x[0].maximum(-x[1]).relu(), magnitude(x))),
    "sign": (torch.sign, rising(torch.sign)),
    "floor": (torch.floor, rising(torch.floor)),
    "silu": (F.silu, smooth(F.silu)),
    "gelu": (F.gelu, smooth(F.gelu)),
    "tanh": (torch.tanh, smooth(torch.tanh)),
    "sigmoid": (torch.sigmoid, smooth(torch.sigmoid)),
}
BINARY = {
    "add": (operator.add, add),
    "sub": (operator.sub, lambda x, y: add(x, neg(y))),
    "mul": (operator.mul, mul),
    "maximum": (lambda x, y: x.clamp(min=y), rising(torch.maximum)),
    "minimum": (lambda x, y: x.clamp(max=y), rising(torch.minimum)),
}
COMPARISONS = {
    "lt": (operator.lt, less),
    "gt": (operator.gt, lambda x, y: less(y, x)),
    "ge": (operator.ge, at_least),
    "eq": (operator.eq, lambda x, y: rising(torch.minimum)(at_least(x, y), at_least(y, x))),
}
LOGIC = {
    "logical_and": (torch.logical_and, rising(torch.minimum)),
    "logical_or": (torch.logical_or, rising(torch.maximum)),
    "add": (operator.add, rising(torch.maximum)),
}
POINTWISE = {
    **UNARY,
    **BINARY,
    **COMPARISONS,
    "where": (torch.where, where),
    "clamp": (torch.clamp, rising(lambda x, low, high: x.maximum(low).minimum(high))),
}


class TooLarge(Exception):
    """The op that was drawn is dropped."""


@dataclass(eq=False)
class Value:
    handle: Any  # a value of the definition; in a traced case, what eager PyTorch gives
    bounds: tuple[torch.Tensor, torch.Tensor]
    dtype: torch.dtype | None  # None for a number

    @property
    def shape(self):
        return tuple(self.bounds[0].shape)


@dataclass
class Input:
    memory: torch.Tensor
    shape: tuple[int, ...]
    strides: list[int]
    offset: int

    def on(self, device):
        return self.memory.to(device).as_strided(self.shape, self.strides, self.offset)

    def __repr__(self):
        return f"{self.memory.dtype} {list(self.shape)}, strides {self.strides}, offset {self.offset}"


class Case:
    """A graph built with `FusionDefinition`, or if `traced` a PyTorch function. The simplest choice comes first."""

    def __init__(self, random, sizes=SMALL, elements=12_000, moves=7, traced=False):
        self.random, self.sizes, self.elements, self.traced = random, sizes, elements, traced
        self.generator = torch.Generator().manual_seed(random.randrange(1000))
        self.dtype = self.pick(*HALVES, *FLOATS)
        self.tf32 = not self.one_in(10)
        self.is_awkward = self.one_in(3)
        forced = random.sample(list(PARAMS), self.pick(0, 0, 0, 1, 1, 2, 3))
        self.params = {name: self.pick(*PARAMS[name]) for name in forced}
        self.inputs, self.values, self.steps, self.dimensions, self.latest_product = {}, [], [], [], None
        self.saved = []  # further outputs, as a backward pass would need
        self.fd = FusionDefinition()
        with self.fd:
            self._outputs(self._graph(moves) + self.saved)

    def __repr__(self):
        inputs = "".join(f"\n{x}" for x in self.inputs.values())
        graph = "\n".join(f"T{self.values.index(x)} = {label}" for x, _, _, label in self.steps)
        return f"{graph if self.traced else self.fd}{inputs}\ntf32={self.tf32}, {self.params}"

    def compile(self, device):
        """The program and its inputs. Forced params that are refused are dropped, so that every case runs."""
        inputs = [x.on(device) if isinstance(x, Input) else x for x in self.inputs.values()]
        fusion = matweld.fuse(self._function()) if self.traced else self.fd
        options = dict(arch=SMALL_CARD, params=MatmulParams(**self.params), watchdog=True, tf32=self.tf32)
        try:
            return fusion.compile(inputs, **options), inputs
        except ScheduleError:
            if not self.params:
                raise
            self.params = {}
            return self.compile(device)

    def check(self, device):
        program, inputs = self.compile(device)
        before = [x.clone() for x in inputs if isinstance(x, torch.Tensor)]
        for i, (output, (value, order)) in enumerate(zip(program(*inputs), self.outputs, strict=True)):
            assert (output.shape, output.dtype, output.device.type) == (value.shape, value.dtype, device), i
            assert order is None or output.permute(order).is_contiguous(), (i, output.stride())
            given, (low, high) = output.cpu().double(), (rounded(end, value.dtype) for end in value.bounds)
            if wrong := (~((low <= given) & (given <= high))).nonzero().tolist():
                at = tuple(wrong[0])
                raise AssertionError(
                    f"output {i} has {len(wrong)} wrong elements of {given.numel()}: the one at {at} is {given[at]},"
                    f" and must be from {low[at]} to {high[at]}\n{program.explain()}"
                )
        assert all(map(torch.equal, before, (x for x in inputs if isinstance(x, torch.Tensor))))
        assert program.explain()
        return program

    def _function(self):
        place = self.values.index
        given, results = list(map(place, self.inputs)), [place(value) for value, _ in self.outputs]
        steps = [(place(x), function, list(map(place, args))) for x, function, args, _ in self.steps]

        def function(*inputs):
            values = {position: inputs[i] for i, position in enumerate(given)}
            for position, step, args in steps:
                values[position] = step(*[values[arg] for arg in args])
            return [values[position] for position in results]

        return function

    # Choices

    def pick(self, *choices):
        return choices[self.random.randrange(len(choices))]

    def one_in(self, count):
        return self.random.randrange(count) == count - 1

    def order(self, rank):
        return self.random.sample(range(rank), rank)

    def size(self):
        """Sizes repeat, so that a mistaken axis still fits."""
        is_new = not self.dimensions or not self.one_in(4)
        self.dimensions.append(0 if self.one_in(60) else self.pick(*(self.sizes if is_new else self.dimensions)))
        return self.dimensions[-1]

    def factors(self, shape):
        """Another shape with as many elements."""
        sizes = list(shape) or [1]
        for _ in range(self.pick(1, 1, 2, 3)):
            axis = self.random.randrange(len(sizes))
            if axis and (len(sizes) > 4 or self.one_in(2)):
                sizes[axis - 1 : axis + 1] = [sizes[axis - 1] * sizes[axis]]
            else:
                part = self.pick(*(x for x in (2, 3, 4, 8, 64, 128, 1) if sizes[axis] % x == 0))
                sizes[axis : axis + 1] = [part, sizes[axis] // part][:: self.pick(1, -1)]
        return tuple(sizes)

    def narrowed(self, shape):
        """A shape that broadcasts to `shape`."""
        return tuple(1 if self.one_in(3) else size for size in shape[self.pick(0, 0, *range(len(shape) + 1)) :])

    # Inputs

    def input(self, shape, dtype):
        """NaN lies around and between its elements."""
        if math.prod(shape) > 4 * self.elements:
            raise TooLarge
        rank, is_odd = len(shape), self.is_awkward and self.one_in(2)
        order = self.pick(range(rank), [*range(rank - 2), *range(rank)[:-3:-1]], self.order(rank))
        strides, stride = [0] * rank, self.pick(1, 1, 1, 2) if is_odd else 1
        for axis in reversed(order):
            if not (is_odd and self.one_in(8)):
                strides[axis] = stride
                stride *= max(shape[axis], 1)
                stride += self.pick(0, 1, 2, 8, stride, -(stride // 2)) if is_odd else self.pick(0, *[-stride % 8] * 5)
        offset = self.pick(0, 1, 2, 3, 4, 8) if is_odd else self.pick(0, 16)
        span = sum(size * stride for size, stride in zip(shape, strides, strict=True))
        data = torch.randint(-2, 3, (offset + span + 64,), generator=self.generator)
        data = data > 0 if dtype is torch.bool else data.to(dtype)
        is_used = torch.zeros_like(data, dtype=torch.bool)
        is_used.as_strided(shape, strides, offset).fill_(True)
        memory = data.masked_fill(~is_used, math.nan if dtype.is_floating_point else 99)
        given = Input(memory, shape, strides, offset)
        tensor = given.on("cpu")
        handle = tensor if self.traced else self.fd.from_pytorch(tensor, static_sizes=self.one_in(4))
        self.values.append(Value(handle, (tensor.double(),) * 2, dtype))
        self.inputs[self.values[-1]] = given
        return self.values[-1]

    def integers(self, numbers, dtype):
        """An index or offsets, between numbers that are out of any range."""
        stride, offset = (self.pick(1, 2), self.pick(0, 1)) if self.is_awkward else (1, 0)
        memory = torch.full((offset + stride * len(numbers) + 4,), 2**30, dtype=dtype)
        given = Input(memory, (len(numbers),), [stride], offset)
        tensor = given.on("cpu").copy_(torch.tensor(numbers, dtype=dtype))
        handle = tensor if self.traced else self.fd.from_pytorch(tensor)
        self.values.append(Value(handle, (tensor.double(),) * 2, dtype))
        self.inputs[self.values[-1]] = given
        return self.values[-1]

    def number(self):
        number, is_argument = self.pick(*NUMBERS), self.one_in(2)
        handle = self.fd.define_scalar() if is_argument and not self.traced else number
        self.values.append(value := Value(handle, (torch.tensor(number).double(),) * 2, None))
        if is_argument:
            self.inputs[value] = number
        else:
            self.steps.append((value, lambda: number, (), repr(number)))
        return value

    def tensor(self, shape, dtype, depth=2):
        """An input, an earlier value, or views and pointwise ops of these."""
        kind = self.random.randrange(20) if depth and shape else 0
        deeper = functools.partial(self.tensor, dtype=dtype, depth=depth - 1)
        if kind == 9:
            order = self.order(len(shape))
            return self.permute(deeper(tuple(shape[order.index(i)] for i in range(len(shape)))), order)
        if kind == 10:
            return self.reshape(deeper(self.factors(shape)), shape)
        if kind == 11:
            axis, start, step = self.random.randrange(len(shape)), self.pick(0, 8, 1), self.pick(1, 1, 2)
            stop = start + step * shape[axis]
            whole = deeper((*shape[:axis], stop + self.pick(0, 8, 3), *shape[axis + 1 :]))
            return self.slice(whole, axis, slice(start, stop, step))
        if kind == 12:
            return self.expand(deeper(self.narrowed(shape)), shape)
        if kind == 13:
            return self.cast(deeper(shape, dtype=self.pick(*FLOATS, *FLOATS, torch.int8, torch.int32)), dtype)
        if kind in (14, 15, 16) and dtype in FLOATS:
            return self.cast(self.elementwise(deeper(shape), depth - 1), dtype)
        if kind == 17 and (same := [x for x in self.values if x.shape == shape and x.dtype in FLOATS]):
            return self.cast(self.pick(*same), dtype)
        if kind > 17 and dtype in FLOATS:
            return self.gather(deeper((self.pick(5, 1, 24), *shape[1:])), shape[0])
        return self.input(shape, dtype)

    def partner(self, x, depth):
        """What `x` may be combined with."""
        kind = self.random.randrange(6)
        if kind == 4:
            return self.number()
        if kind == 5:
            fitting = (y for y in self.values if y.dtype in FLOATS and len(y.shape) <= len(x.shape))
            aligned = (y for y in fitting if all(a in (1, b) for a, b in zip(y.shape[::-1], x.shape[::-1])))  # noqa: B905
            return self.pick(*list(aligned)[-6:])
        return self.tensor(self.narrowed(x.shape), self.pick(self.dtype, self.dtype, *FLOATS), depth)

    # Ops

    def apply(self, name, args, function, bounds=None, **keywords):
        """`fd.ops.name(*args, **keywords)`, which is `function(*args)` in PyTorch and by default rises with them."""
        return self.custom(name, lambda ops, *xs: getattr(ops, name)(*xs, **keywords), args, function, bounds, keywords)

    def custom(self, name, define, args, function, bounds=None, keywords=""):
        # PyTorch may round an operand of rank 0 to the dtype of the others.
        ends = [x.bounds if x.shape else hull(hull(x.bounds, torch.half), torch.bfloat16) for x in args]
        result = (bounds or rising(function))(*ends)
        if result[0].numel() > self.elements * 4 or not (magnitude(result) < LARGEST).all():
            raise TooLarge
        handles = [x.handle for x in args]
        handle = function(*handles) if self.traced else define(self.fd.ops, *handles)
        dtype = handle.dtype if self.traced else handle.dtype.value
        self.values.append(value := Value(handle, hull(result, dtype) if dtype in FLOATS else result, dtype))
        label = f"{name}({', '.join(f'T{self.values.index(x)}' for x in args)}) {keywords}"
        self.steps.append((value, function, args, label))
        return value

    def pointwise(self, name, *args):
        return self.apply(name, args, *POINTWISE[name])

    def cast(self, x, dtype):
        if x.dtype is dtype:
            return x
        bounds = rising(lambda end: rounded(end, dtype))
        return self.apply("cast", [x], lambda x: x.to(dtype), bounds, dtype=DataType(dtype))

    def permute(self, x, order):
        return self.apply("permute", [x], lambda x: x.permute(order), dims=order)

    def reshape(self, x, shape):
        return self.apply("reshape", [x], lambda x: x.reshape(shape), new_shape=shape)

    def expand(self, x, shape):
        dims = list(range(len(shape) - len(x.shape), len(shape)))
        return self.apply("broadcast_in_dim", [x], lambda x: x.expand(shape), shape=shape, broadcast_dims=dims)

    def slice(self, x, axis, part):
        parts = [part if i == axis else slice(0, size, 1) for i, size in enumerate(x.shape)]
        starts, ends, steps = ([getattr(each, name) for each in parts] for name in ("start", "stop", "step"))
        index = (*[slice(None)] * axis, part)
        return self.apply("slice", [x], lambda x: x[index], start_indices=starts, end_indices=ends, strides=steps)

    def gather(self, x, count):
        """Only a traced function may have negative indices."""
        rows = x.shape[0]
        numbers = torch.randint(-rows if self.traced else 0, rows, (count,), generator=self.generator).tolist()
        index = self.integers(numbers, self.pick(torch.int64, torch.int32))
        return self.apply("index_select", [x, index], lambda x, index: x[index.long()], dim=0)

    def concat(self, parts, axis):
        def define(ops, *xs):
            return ops.cat(xs, axis)

        return self.custom("cat", define, parts, lambda *xs: torch.cat(xs, axis), keywords=f"dim={axis}")

    def arrange(self, x, order):
        back = [order.index(axis) for axis in range(len(order))]
        places = [len(order) - 1 - place for place in back]
        return self.apply(
            "stride_order", [x], lambda x: x.permute(order).contiguous().permute(back), stride_order=places
        )

    def condition(self, x, depth):
        if self.one_in(4):
            return self.input(self.narrowed(x.shape), torch.bool)
        first = self.pointwise(self.pick(*COMPARISONS), x, self.partner(x, depth))
        if self.one_in(4):
            name = self.pick(*LOGIC)
            return self.apply(name, [first, self.condition(x, 0)], *LOGIC[name])
        return first

    def elementwise(self, x, depth=2):
        kind = self.random.randrange(12)
        if kind < 3:
            return self.pointwise(self.pick("relu", "neg", *UNARY), x)
        if kind == 8:
            return self.pointwise("where", self.condition(x, depth), *[x, self.partner(x, depth)][:: self.pick(1, -1)])
        if kind == 9:
            return self.pointwise("clamp", x, self.number(), self.number())
        if kind == 10:
            return self.pointwise("mul", x, self.condition(x, depth))
        if kind == 11:
            return self.cast(x, self.pick(*FLOATS))
        name, other = self.pick("add", "mul", "add", "mul", *BINARY), self.partner(x, depth)
        return self.pointwise(name, *[x, other][:: self.pick(1, -1) if other.dtype or name in ("add", "sub") else 1])

    def product(self, a, b_shape, spelling):
        """`a @ b` for a new `b`."""
        if spelling == "linear" and len(b_shape) == 2:
            result = self.apply("linear", [a, self.tensor(b_shape[::-1], a.dtype)], F.linear, bilinear(F.linear))
        elif spelling == "sum" and min(len(a.shape), len(b_shape)) > 1:
            result = self._multiply_and_sum(a, self.tensor(b_shape, a.dtype))
        else:
            result = self.apply("matmul", [a, self.tensor(b_shape, a.dtype)], torch.matmul, bilinear(torch.matmul))

        def sibling(shares_a):
            if shares_a:
                return self.product(a, b_shape, spelling)
            k = self.size()
            return self.product(
                self.tensor((*a.shape[:-1], k), a.dtype), (*b_shape[:-2], k, *b_shape[1:][-1:]), spelling
            )

        self.latest_product = result, sibling
        return result

    def grouped(self, a, b_shape, offsets):
        """`grouped_mm` of `a` and a new `b`."""

        def bounds(x, y, ends):
            return bilinear(lambda x, y: grouped_mm(x, y, ends[0]))(x, y)

        result = self.apply("grouped_mm", [a, self.tensor(b_shape, a.dtype), offsets], grouped_mm, bounds)

        def sibling(shares_a):
            if shares_a or len(a.shape) == len(b_shape):
                return self.grouped(a if shares_a else self.tensor(a.shape, a.dtype), b_shape, offsets)
            k = self.size()
            return self.grouped(self.tensor((*a.shape[:-1], k), a.dtype), (*b_shape[:-2], k, b_shape[-1]), offsets)

        self.latest_product = result, sibling
        return result

    def contraction(self, a, b_shape, axis):
        """The sum of `a * b` along any axis, for a new `b`. Either may be broadcast along any, that one included."""
        terms = self.pointwise("mul", *[a, self.tensor(b_shape, a.dtype)][:: self.pick(1, -1)])
        result = self.reduce("sum", terms, [axis], keepdim=False)

        def sibling(shares_a):
            if shares_a:
                return self.contraction(a, b_shape, axis)
            k = self.size()
            first, second = ((*shape[:axis], k, *shape[axis + 1 :]) for shape in (a.shape, b_shape))
            return self.contraction(self.tensor(first, a.dtype), second, axis)

        self.latest_product = result, sibling
        return result

    def reduce(self, name, x, dims, keepdim):
        reduce = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}[name]

        def function(x):
            return reduce(x, dims, keepdim)

        def total(x):
            return summed(*map(function, x), function(magnitude(x)), grain(x))

        return self.apply(name, [x], function, total if name == "sum" else None, dims=dims, keepdim=keepdim)

    def _multiply_and_sum(self, a, b):
        def define(ops, x, y):
            x = ops.broadcast(x, [False] * x.ndim + [True])
            y = ops.broadcast(y, [False] * (y.ndim - 2) + [True, False, False])
            return ops.sum(ops.mul(y, x) if is_turned else ops.mul(x, y), -2)

        def function(x, y):
            return torch.einsum("...mk,...kn->...mn", x, y)

        is_turned = self.one_in(2)
        return self.custom("einsum", define, [a, b], function, bilinear(torch.matmul))

    # Moves, each from the latest value to the next

    def _first(self):
        if self.one_in(7):
            sizes = [self.size() if i < 3 else self.pick(2, 3) for i in self.order(self.pick(3, 2, 4, 1, 5))]
            a_shape, b_shape = (tuple(1 if self.one_in(3) else size for size in sizes) for _ in range(2))
            return self.contraction(self.tensor(a_shape, self.dtype), b_shape, self.random.randrange(len(sizes)))
        if self.one_in(5):
            return self._experts(self.tensor((self.size(), self.size()), self.dtype))
        batch = tuple(self.pick(2, 3, 1) for _ in range(self.pick(0, 0, 0, 0, 1, 1, 2, 3, 4)))
        rows = () if not batch and self.one_in(10) else (self.size(),)
        return self._chain(self.tensor((*batch, *rows, self.size()), self.dtype))

    def _chain(self, x):
        """`x` is the first operand of a product, or at times the second."""
        a, spelling = self.cast(x if x.shape else self.reshape(x, (1,)), self.dtype), self.pick("@", "linear", "sum")
        if len(a.shape) > 1 and self.latest_product and self.one_in(4):
            left = self.tensor((self.size(), a.shape[-2]), a.dtype)
            return self.apply("matmul", [left, a], torch.matmul, bilinear(torch.matmul))
        if self.one_in(12):
            return self.product(a, a.shape[-1:], spelling)
        batch = self.narrowed(a.shape[:-2]) if self.one_in(2) else ()
        batch = (
            tuple(self.pick(2, 3) if size == 1 else size for size in (1, *a.shape[:-2])) if self.one_in(10) else batch
        )
        return self.product(a, (*batch, a.shape[-1], self.size()), spelling)

    def _experts(self, x):
        """A product whose rows, K or columns are cut. In a trace PyTorch would refuse most pitches that are drawn."""
        if self.traced or len(x.shape) != 2:
            return self._chain(x)
        a, groups, n = self.cast(x, self.dtype), self.pick(3, 1, 2, 5), self.size()
        (m, k), cut = a.shape, self.pick("m", "m", "m", "k", "n")
        size = {"m": m, "k": k, "n": n}[cut]
        ends = sorted(self.pick(size, 0, *[self.random.randrange(size + 1)] * 3) for _ in range(groups))
        a = self.tensor((groups, m, k), a.dtype) if cut == "n" else a
        return self.grouped(a, (groups, k, n) if cut == "m" else (k, n), self.integers(ends, torch.int32))

    def _combine(self, x):
        """A sum of a function of gathered rows."""
        if not x.shape or not x.shape[0]:
            return x
        sizes, axis = [self.size(), self.pick(2, 1, 3, 9)], self.pick(1, 1, 0)
        rows = self.gather(self.elementwise(x) if self.one_in(4) else x, math.prod(sizes))
        rows = self.reshape(rows, (*(sizes if axis else sizes[::-1]), *x.shape[1:]))
        return self.reduce("sum", rows if self.one_in(4) else self.elementwise(rows), [axis], self.one_in(4))

    def _concat(self, x):
        """Side by side, or interleaved."""
        parts = self._sibling(x, shares_a=True) if self.one_in(3) else (x, self.elementwise(x))
        parts, rank = [self.cast(part, parts[0].dtype) for part in parts], len(parts[0].shape)
        if not rank or self.one_in(4):
            return self.concat([self.reshape(part, (*part.shape, 1)) for part in parts], rank)
        return self.concat(parts, self.pick(rank - 1, self.random.randrange(rank)))

    def _sibling(self, x, shares_a):
        """Another product of the latest one's shape, which `x` then meets."""
        latest, sibling = self.latest_product
        other = sibling(shares_a)
        if math.prod(x.shape) != math.prod(other.shape):
            x = latest
        return x, other if other.shape == x.shape else self.reshape(other, x.shape)

    def _meet(self, x, y):
        x, y = [self.elementwise(z) if self.one_in(2) else z for z in (x, y)][:: self.pick(1, -1)]
        if self.one_in(4):
            condition = self.pointwise("gt", self.pick(x, y), self.number())
            return self.pointwise("where", self._mixed(condition), self._mixed(x), self._mixed(y))
        return self.pointwise(self.pick("mul", *BINARY), self._mixed(x), self._mixed(y))

    def _mixed(self, x):
        """At times, the same shape with its elements in other places."""
        if not self.one_in(5):
            return x
        turned = self.permute(x, self.order(len(x.shape)))
        return turned if turned.shape == x.shape else self.reshape(turned, x.shape)

    def _dual(self, x):
        return self._meet(*self._sibling(x, shares_a=True))

    def _add_product(self, x):
        terms = self._sibling(x, shares_a=self.one_in(6))
        terms = [self.pointwise("mul", term, self.number()) if self.one_in(3) else term for term in terms]
        terms = [self.pointwise("add", term, self.partner(term, 1)) if self.one_in(5) else term for term in terms]
        return self.pointwise("add", *terms[:: self.pick(1, -1)])

    def _chunk(self, x):
        if not x.shape:
            return x
        axis, half = len(x.shape) - 1, x.shape[-1] // 2
        parts = self.pick(*[((0, half, 1), (half, 2 * half, 1))] * 3, ((0, 2 * half, 2), (1, 2 * half, 2)))
        if self.one_in(3):
            self.saved.append(x)
        return self._meet(*(self.slice(x, axis, slice(*part)) for part in parts))

    def _view(self, x):
        kind, rank = self.random.randrange(9), len(x.shape)
        if kind < 3 or not rank:
            return self.reshape(x, self.factors(x.shape))
        if kind < 6:
            return self.permute(x, self.order(rank))
        if kind == 6:
            axis = self.random.randrange(rank)
            start, stop = self.pick(0, 1, x.shape[axis] // 2), self.pick(x.shape[axis], -1, 8)
            return self.slice(x, axis, slice(start, stop, self.pick(1, 2)))
        if kind == 7:
            return self.expand(x, tuple(self.pick(2, 1) if size == 1 else size for size in (1, *x.shape)))
        return self.arrange(x, self.order(rank))

    def _reduce(self, x):
        if not (rank := len(x.shape)):
            return x
        some = sorted(self.order(rank)[: self.pick(1, 1, 2, rank)])
        dims = self.pick([rank - 1], list(range(rank - 1)) or [0], [max(rank - 2, 0)], some)
        name = self.pick("sum", "sum", "max", "min") if all(x.shape[axis] for axis in dims) else "sum"
        result = self.reduce(name, x, dims, keepdim := self.one_in(2))
        return self.pointwise(self.pick(*BINARY), x, result) if keepdim and self.one_in(3) else result

    def _graph(self, count):
        """The ends of its branches."""
        ends = []
        while not ends:
            with contextlib.suppress(TooLarge):
                ends.append(self._first())
        moves = [self.elementwise] * 5 + [self._view] * 3 + [self._reduce, self._dual, self._add_product] * 2
        moves += [self._chain, self._chunk, lambda x: self._meet(x, x), self._experts, self._combine, self._concat]
        trail = list(ends)
        for _ in range(self.random.randrange(count + 1)):
            if self.one_in(6):
                ends.append(self.pick(*trail))
            with contextlib.suppress(TooLarge):
                ends[-1] = self.pick(*moves)(ends[-1])
                trail.append(ends[-1])
        return ends

    def _outputs(self, ends):
        tensors = [x for x in self.values if x.dtype]
        self.outputs = []
        for x in ends + [self.pick(*tensors[::-1]) for _ in range(self.pick(0, 0, 0, 1, 2))]:
            order = self.order(len(x.shape)) if x.shape and self.one_in(3) else None
            with contextlib.suppress(TooLarge):
                x = self.cast(x, self.pick(*FLOATS)) if self.one_in(3) else x
            self.outputs.append((x if order is None else self.arrange(x, order), order))
            if not self.traced:
                self.fd.add_output(self.outputs[-1][0].handle)
