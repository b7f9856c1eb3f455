"""Fusions as users write them, against the same maths in plain PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_right, define, normal
from hypothesis import given, settings
from hypothesis import strategies as st
from kinds import SMALL_TILE

from matweld import DataType, FusionDefinition, MatmulParams, ScheduleError
from matweld.cli import accuracy
from matweld.codegen.expr import Call
from matweld.codegen.primitives import device_function
from matweld.fusion.pointwise import POINTWISE

M, N, K = 72, 88, 40


def operands(device, dtype=torch.bfloat16):
    return normal(device, M, K, dtype=dtype, scale=K**-0.5), normal(device, N, K, dtype=dtype)


def check(function, reference, *inputs, kernels=1, unfused=0, params=None):
    program = define(function, *inputs).compile(inputs, params=params)
    assert (len(program.kernels), len(program.unfused)) == (kernels, unfused), program.explain()
    expected = reference(*(x.double() if isinstance(x, torch.Tensor) else x for x in inputs))
    outputs = program(*inputs)
    for output, exact in zip(outputs, expected if isinstance(expected, tuple) else [expected], strict=True):
        assert_right(output, exact, K)
    return outputs


def in_torch(name):
    special = {
        "truediv": torch.div,
        "div_rn": torch.div,
        "tanh_gelu": lambda x: F.gelu(x, approximate="tanh"),
        "tanh_gelu_backward": lambda grad, x: torch.ops.aten.gelu_backward(grad, x, approximate="tanh"),
        "leaky_relu": lambda x, slope: F.prelu(x.reshape(1, -1), slope.flatten()).view_as(x),
        "threshold_backward": lambda grad, x, limit: grad.masked_fill(x <= limit, 0),
        "where": lambda condition, x, y: torch.where(condition > 0, x, y),
    }
    return special.get(name) or getattr(torch, name, None) or getattr(F, name, None) or getattr(torch.ops.aten, name)


LARGEST = torch.finfo(torch.float32).max
SPECIAL = [0.0, 1e-40, 1e-30, 1e-6, 0.199, 0.201, 0.5, 1.0, 3.0, 6.1, 30.0, 80.0, 89.0, 100.0, 1e5, 1e27, LARGEST]
SPECIAL = [*SPECIAL, torch.inf, *(-x for x in SPECIAL), -torch.inf, torch.nan]
GRADIENTS = [name for name in POINTWISE if name.endswith("_backward") and POINTWISE[name].arity == 2]
# The absolute errors. Those of logaddexp and logit are eager's near a result of 0, and tanh_gelu's is float64's own.
ABSOLUTE = {"gelu": 2e-7, "tanh_gelu": 1e-14, "sinc": 1e-15, "logit": 2e-7, "logaddexp": 2e-7, "logaddexp2": 2e-7}
# Eager's own devices and paths differ in the sign of a zero from these.
ANY_ZERO = {"maximum", "minimum", "fmax", "fmin", "clamp", "relu", "gelu", "tanh_gelu", "sinc"}


def whole_range(device):
    """Three tensors, which hold every pair of special values, every binade in both signs, and ordinary values."""
    special, binades = torch.tensor(SPECIAL), (2 ** torch.linspace(-149, 127.9, 600, dtype=torch.double)).float()
    ordinary = torch.linspace(-9, 9, 4096 - len(special) ** 2 - 2 * len(binades))
    others = torch.cat([binades, -binades, ordinary])
    x = torch.cat([special.repeat_interleave(len(special)), others])
    y = torch.cat([special.repeat(len(special)), others[torch.randperm(len(others))]])
    y[-64:] = x[-64:]  # for comparisons
    return [values.reshape(64, 64).to(device) for values in (x, y, y[torch.randperm(4096)])]


def in_a_kernel(name, x, *others):
    """An fp32 input less a product of zeros puts exact values, and infinities and NaN, in front of the op."""

    def fusion(ops, a, b, x, *others):
        x = x - a @ b
        return ops.cast(getattr(ops, name)(x > 0 if name == "where" else x, *others), DataType.Float)

    inputs = torch.zeros_like(x[:, :8]).bfloat16(), torch.ones_like(x[:8]).bfloat16(), x, *others
    params = MatmulParams(**SMALL_TILE)
    return define(fusion, *inputs).compile(inputs, strict=True, params=params)(*inputs)[0]


def assert_either(output, function, operands, rtol, atol):
    """Each element is float64's, or else eager's, which may overflow on the way or round a whole quotient."""
    exact, eager = function(*(x.double() for x in operands)).float(), function(*operands).float()
    is_near = (output - exact).abs() <= exact.abs().nan_to_num(posinf=0) * rtol + atol
    wrong = ~(is_near | (output == exact) | (output == eager) | (output.isnan() & (exact.isnan() | eager.isnan())))
    assert not wrong.any(), torch.stack([*operands, output, exact, eager])[:, wrong].T[:8].tolist()
    return exact


@pytest.mark.parametrize("name", [name for name in POINTWISE if name not in GRADIENTS])
def test_each_op_over_its_whole_range(device, name):
    operands = whole_range(device)[: POINTWISE[name].arity]
    output = in_a_kernel(name, *operands)
    atol = ABSOLUTE.get(name, 1e-30)
    exact = assert_either(output, in_torch(name), operands, 2e-5 if "gelu" in name else 1e-5, atol)
    zeros = (output == 0) & (exact == 0) & (name not in ANY_ZERO)
    assert torch.equal(output[zeros].signbit(), exact[zeros].signbit())


@pytest.mark.parametrize("name", GRADIENTS)
def test_each_gradient_over_its_whole_range(device, name):
    """A slope passes through zero and is 1 - s near s = 1, so its error is bounded by a part of `grad` too."""
    x, any_size, _ = whole_range(device)
    any_size[any_size.isinf() & (x < -80)] = 1  # there a slope is flushed to zero
    for grad in (any_size, torch.rand_like(x) * 2 - 1):
        assert_either(in_a_kernel(name, grad, x), in_torch(name), (grad, x), 1e-5, grad.abs() * 2e-6 + 1e-30)


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_an_angle_is_reduced_exactly(device, name):
    """Beside multiples of a quarter turn, the result's bits come from far down in pi."""
    multiples = (torch.arange(1, 1025, dtype=torch.double) ** 2 * (torch.pi / 2)).float()
    nearest = torch.tensor([16367173 * 2.0**72, 252.89820861816406, 0.0, 1.0])  # the first is fp32's hardest
    drawn = torch.randint(0x3F000000, 0x7F800000, (3068,), dtype=torch.int32).view(torch.float32)
    x = torch.cat([multiples, nearest, -drawn]).reshape(64, 64).to(device)
    output = in_a_kernel(name, x)
    torch.testing.assert_close(output, in_torch(name)(x.double()).float(), rtol=1e-6, atol=0)
    assert output[x == 0].item() == (name == "cos")


@pytest.mark.parametrize("name", ["div_rn", "floor_divide", "fmod", "remainder"])
def test_whole_numbers_divide_exactly(device, name):
    y = torch.randint(1, 2000, (64, 64), device=device) * torch.tensor([1.0, -1.0], device=device).repeat(32)
    x = y * torch.randint_like(y, -4000, 4000) + torch.randint_like(y, -1, 2)
    assert torch.equal(in_a_kernel(name, x, y), in_torch(name)(x.double(), y.double()).float())


def test_the_gradient_of_tanh_gelu_takes_one_exponential_and_one_reciprocal():
    function = device_function(POINTWISE["tanh_gelu_backward"])
    nodes = [node for value in (function.result, *(value for _, value in function.lets)) for node in value.walk()]
    assert sorted(node.callee.name for node in nodes if isinstance(node, Call)) == ["ex2", "rcp"]


@st.composite
def graphs(draw):
    """Steps (op, operand, operand) over a growing list of values, which starts as p, row, column, whole, scalar."""
    names = ["add", "sub", "mul", "maximum", "minimum", "relu", "tanh", "sigmoid", "silu", "gelu", "neg", "abs"]
    count = draw(st.integers(1, 8))
    return [(draw(st.sampled_from(names)), *(draw(st.integers(0, 4 + i)) for _ in range(2))) for i in range(count)]


@settings(max_examples=25)
@given(graphs(), st.sampled_from([torch.bfloat16, torch.float16, torch.float32]))
def test_any_graph_is_one_kernel(device, steps, side_dtype):
    def run(op, product, *sides):
        values = [product, *sides[:3], sides[3] + sides[0]]
        for name, *args in steps:
            values.append(op(name)(*(values[i] for i in args[: POINTWISE[name].arity])))
        return values[-1] + product

    sides = [normal(device, *shape, dtype=side_dtype) for shape in ((N,), (M, 1), (M, N))]
    check(
        lambda ops, x, w, *rest: run(lambda name: getattr(ops, name), ops.linear(x, w), *rest),
        lambda x, w, *rest: run(in_torch, x @ w.T, *rest),
        *operands(device),
        *sides,
        0.25,
    )


def test_linear_with_bias_and_leading_dimensions(device):
    x, w, bias = normal(device, 3, 5, 7, K), normal(device, N, K), normal(device, N)
    (y,) = check(lambda ops, x, w, b: ops.relu(ops.linear(x, w, b)), lambda *xs: F.relu(F.linear(*xs)), x, w, bias)
    assert y.dtype is torch.bfloat16 and y.is_contiguous()


@pytest.mark.parametrize(
    "shapes", [((K,), (K, N)), ((M, K), (K,)), ((K,), (K,)), ((M, K), (2, K, N)), ((1, M, K), (1, K, 8))]
)
def test_matmul_ranks(device, shapes):
    check(lambda ops, a, b: a @ b, torch.matmul, *(normal(device, *shape) for shape in shapes))


@pytest.mark.parametrize("order", ["mnk", "kmn", "mkn", "nmk"])
@pytest.mark.parametrize("widened", [False, True])
def test_broadcast_multiply_sum(device, order, widened):
    def fusion(ops, a, b):
        def spread(x, own):
            x = ops.permute(x, [own.index(axis) for axis in order if axis in own])
            x = ops.broadcast(x, [axis not in own for axis in order])
            return ops.cast(x, DataType.Float) if widened else x

        return ops.sum(ops.mul(spread(a, "mk"), spread(b, "nk")), [order.index("k")])

    inputs = operands(device, torch.float16)
    (y,) = check(fusion, lambda a, b: torch.einsum(f"mk,nk->{order.replace('k', '')}", a, b), *inputs)
    assert y.dtype is torch.float32 and y.is_contiguous()
    torch.testing.assert_close(define(fusion, *inputs)._graph.evaluate(inputs)[0], y, rtol=1e-4, atol=1e-4)


def test_product_of_inputs_that_are_broadcast_already(device):
    a, b = operands(device)
    fusion = lambda ops, a, b: ops.sum(a * ops.broadcast_in_dim(b, [M, N, K], [1, 2]), -1, keepdim=True)  # noqa: E731
    check(fusion, lambda a, b: (a * b).sum(-1, keepdim=True), a[:, None], b)


def test_permuted_result_and_side_inputs(device):
    check(
        lambda ops, x, w, r, v: ops.permute(ops.linear(x, w), [1, 0]) * r + ops.broadcast(ops.exp(v), [False, True]),
        lambda x, w, r, v: (x @ w.T).T * r + v.exp()[:, None],
        *operands(device),
        normal(device, N, M),
        normal(device, N),
    )


@pytest.mark.parametrize("smem", [True, False])
def test_outputs_of_several_dtypes(device, smem):
    def fusion(ops, x, w, r):
        p = ops.linear(x, w)
        return p, p + r, ops.cast(ops.tanh(p), DataType.Half)

    inputs = *operands(device), normal(device, M, N, dtype=torch.float32)
    params = MatmulParams(smem_epilogue=smem, smem_inputs=smem)
    outputs = check(fusion, lambda x, w, r: (x @ w.T, x @ w.T + r, (x @ w.T).tanh()), *inputs, params=params)
    assert [y.dtype for y in outputs] == [torch.bfloat16, torch.float32, torch.float16]


def test_only_a_written_cast_rounds(device):
    x, w = operands(device)
    fd = define(lambda ops, x, w: (p := ops.linear(x, w), p * 1.0, ops.cast(p, DataType.BFloat16) * 1.0), x, w)
    rounded, unrounded, cast = fd.execute([x, w])
    assert torch.equal(cast, rounded.float()) and not torch.equal(unrounded, cast)
    assert_right(unrounded, x.double() @ w.double().T, K)


def test_more_vectors_than_are_prefetched_and_other_dtypes(device):
    sides = [normal(device, *shape) for shape in ((N,), (1, N), (M, 1), (N,), (M, 1), (N,), (M, 1), ())]
    sides += [torch.arange(N, device=device), torch.rand(M, N, device=device) > 0.5]
    check(
        lambda ops, x, w, *xs: sum(xs, ops.linear(x, w)), lambda x, w, *xs: sum(xs, x @ w.T), *operands(device), *sides
    )


def test_a_scalar_changes_with_no_new_program(device):
    x, w = operands(device)
    fd = define(lambda ops, x, w, alpha: ops.linear(x, w) * (1 - alpha), x, w, 0.0)
    program = fd.compile([x, w, 0.0], strict=True)
    for alpha in (0.5, -3.0):
        assert_right(program(x, w, alpha)[0], x.double() @ w.double().T * (1 - alpha), K)
        assert fd.compile([x, w, alpha], strict=True) is program


def test_one_tensor_in_two_roles(device):
    x = normal(device, K, K)
    check(lambda ops, x: x + ops.linear(x, x), lambda x: x + x @ x.T, x)


def test_several_products_become_several_kernels(device):
    def mlp(ops, x, gate, up, down):
        return ops.linear(ops.cast(ops.silu(ops.linear(x, gate)) * ops.linear(x, up), DataType.BFloat16), down) + x

    inputs = *operands(device), normal(device, N, K), normal(device, K, N, scale=0.1)
    program = define(mlp, *inputs).compile(inputs, strict=True)
    x, gate, up, down = (t.double() for t in inputs)
    expected = (F.silu(x @ gate.T) * (x @ up.T)) @ down.T + x
    assert len(program.kernels) == 2
    assert (program(*inputs)[0] - expected).norm() < 5e-3 * expected.norm()


@pytest.mark.parametrize(
    ("fusion", "reference", "shapes", "dtype", "kernels", "reason"),
    [
        (lambda ops, a, b: a @ b, torch.matmul, [(M, K), (K, N)], torch.float32, 0, "TF32 is off"),
        (lambda ops, a, b: a @ b, torch.matmul, [(M, K), (K, N)], torch.float64, 0, "Double and Double"),
        (lambda ops, a, b: ops.sum(a, 0) @ b, lambda a, b: a.sum(0) @ b, [(M, K), (K, N)], torch.float16, 1, "reduces"),
        (
            lambda ops, a, b, c: a @ b + c,
            lambda a, b, c: a @ b + c,
            [(1, K), (K, N), (M, N)],
            torch.float16,
            1,
            "larger",
        ),
        (
            lambda ops, a, b: (p := a @ b) + ops.permute(p, [1, 0]),
            lambda a, b: a @ b + (a @ b).T,
            [(M, K), (K, M)],
            torch.float16,
            1,
            "different elements",
        ),
    ],
)
def test_what_cannot_fuse_runs_in_pytorch_and_is_reported(device, fusion, reference, shapes, dtype, kernels, reason):
    inputs = [normal(device, *shape, dtype=dtype) for shape in shapes]
    fd = define(fusion, *inputs)
    program = fd.compile(inputs)
    assert len(program.kernels) == kernels and len(program.unfused) == 1 and reason in program.explain()
    expected = reference(*(x.double() for x in inputs))
    assert (program(*inputs)[0] - expected).norm() < 3e-3 * expected.norm()
    with pytest.raises(ScheduleError, match=reason):
        fd.compile(inputs, strict=True)


def test_constants_that_are_not_finite(device):
    x, w = operands(device)
    with FusionDefinition() as fd:
        p = fd.ops.linear(fd.from_pytorch(x), fd.from_pytorch(w))
        fd.add_output(fd.ops.minimum(p, fd.define_scalar(float("inf"))))
        fd.add_output(p - -1e300)
    clamped, overflowed = fd.execute([x, w])
    assert_right(clamped, x.double() @ w.double().T, K)
    assert overflowed.isposinf().all()


@pytest.mark.parametrize(("bias", "dtype"), [(0, torch.float32), (-2, torch.float32), (-4.5, torch.bfloat16)])
def test_gelu_keeps_the_accuracy_rule_on_a_narrow_range(device, bias, dtype):
    a, b = normal(device, 64, 8, scale=0), normal(device, 8, 64)
    inputs = a, b, normal(device, 64, 64, dtype=torch.float32, scale=0.04) + bias
    fd = define(lambda ops, a, b, x: ops.cast(ops.gelu(a @ b + x), DataType(dtype)), *inputs)
    (verdict,) = accuracy.compare(fd, inputs, fd.execute(inputs))
    assert verdict.ok, verdict


@pytest.mark.parametrize(
    ("dtype", "given", "held"),
    [(DataType.BFloat16, 1.003, 1.0), (DataType.Half, 1e5, torch.inf), (DataType.Bool, 2, 1)],
)
def test_a_scalar_is_rounded_to_its_dtype(device, dtype, given, held):
    x, w = operands(device)
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.linear(fd.from_pytorch(x), fd.from_pytorch(w)) * fd.define_scalar(dtype=dtype))
    assert_right(fd.execute([x, w, given])[0], x.double() @ w.double().T * held, K)


def test_autocast_and_the_default_device_change_nothing(device):
    x = normal(device, 16, 16, dtype=torch.float32)
    with torch.autocast(device), torch.device("meta"):
        (y,) = define(lambda ops, x: x @ x * 2 + 2**x, x).execute([x])
    torch.testing.assert_close(y, x @ x * 2 + 2**x)


def test_a_cast_that_changes_nothing_is_not_left_to_pytorch(device):
    check(lambda ops, x, w: ops.linear(ops.cast(x, x.dtype), w), F.linear, *operands(device))


def test_a_deep_copy_runs(device):
    x, w = operands(device)
    fd = define(lambda ops, x, w: ops.linear(x, w), x, w)
    (y,) = fd.execute([x, w])
    assert torch.equal(copy.deepcopy(fd).execute([x, w])[0], y)
    assert torch.equal(copy.deepcopy(fd.compile([x, w]))(x, w)[0], y)
