"""The front end: dtypes, printing and errors."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_right, define, normal

from matweld import DataType, DefinitionError, FusionDefinition, InputError, MatmulParams, ScheduleError, quantize_nvfp4

BF16, HALF, FLOAT, DOUBLE, INT = DataType.BFloat16, DataType.Half, DataType.Float, DataType.Double, DataType.Int
BOOL = DataType.Bool

# What nvFuser 0.2.34 gives. An operand is a matrix of that dtype, a tensor of no dimensions if in a list, or a scalar.
PROMOTIONS = [
    *((name, [BF16], BF16) for name in ("abs", "relu", "silu", "sum")),
    *((name, [BF16], FLOAT) for name in ("neg", "sigmoid", "tanh", "erf", "exp", "log", "log1p", "sqrt", "rsqrt")),
    *((name, [BF16, BF16], BF16) for name in ("matmul", "linear")),
    *(
        (name, [BF16, other], FLOAT)
        for name in ("add", "sub", "mul", "div", "truediv", "pow", "maximum", "minimum")
        for other in (BF16, HALF, 2.0)
    ),
    ("add", [BF16, [DOUBLE]], FLOAT),
    ("add", [BF16, DOUBLE], DOUBLE),
    ("add", [BF16, INT], FLOAT),
    ("add", [INT, 2.0], DOUBLE),
    ("div", [INT, INT], INT),
]
# Ops that follow the same rules, and were not checked against nvFuser.
PROMOTIONS += [
    *((name, [BF16, 2.0], BOOL) for name in ("eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or")),
    *((name, [BF16], BF16) for name in ("max", "min")),
    ("where", [BOOL, BF16, 0.0], BF16),
    ("where", [BOOL, BF16, FLOAT], FLOAT),
    ("clamp", [BF16, 0.0], BF16),
    ("clamp", [BF16, 0.0, 1.0], BF16),
    ("gelu_backward", [BF16, BF16], FLOAT),
    ("mul", [BF16, BOOL], FLOAT),
]


@pytest.mark.parametrize(("name", "operands", "expected"), PROMOTIONS)
def test_dtypes_promote_as_in_nvfuser(name, operands, expected):
    def operand(kind):
        if isinstance(kind, float):
            return fd.define_scalar(kind)
        return fd.define_tensor([], dtype=kind[0]) if isinstance(kind, list) else fd.define_tensor([-1, -1], dtype=kind)

    with FusionDefinition() as fd:
        assert getattr(fd.ops, name)(*map(operand, operands)).dtype is expected


def test_it_prints_as_maths():
    with FusionDefinition() as fd:
        x, w = fd.define_tensor([-1, 64], True, BF16), fd.define_tensor([32, 64], True, BF16)
        fd.ops.exp(x)
        fd.add_output(fd.ops.relu(fd.ops.linear(x, w)) * 2)
    assert str(fd).splitlines() == [
        "fusion(T0: BFloat16[?, 64], T1: BFloat16[32, 64]):",
        "    T3: BFloat16[64, 32] = permute(T1, axes=[1, 0])",
        "    T4: BFloat16[?, 32] = matmul(T0, T3)",
        "    T5: BFloat16[?, 32] = relu(T4)",
        "    S6: Int = 2",
        "    T7: Float[?, 32] = mul(T5, S6)",
        "    return T7",
    ]


def test_its_repr_runs():
    def fusion(ops, x, w, bias, alpha):
        p = ops.sum(ops.broadcast(x, [False, True, False]) * ops.broadcast_in_dim(w, [-1, 16, -1], [1, 2]), 2, True)
        q = ops.gelu(ops.linear(x, w, bias) * alpha - 0.1, approximate="tanh")
        return ops.minimum(p, float("inf")), ops.cast(ops.permute(q, [1, 0]), HALF), ops.sum(x, dtype=FLOAT)

    inputs = normal("cpu", 8, 24), normal("cpu", 16, 24), normal("cpu", 16), 0.5
    fd, names = define(fusion, *inputs), {}
    exec(repr(fd), names)
    assert (repr(names["fd"]), str(names["fd"])) == (repr(fd), str(fd))
    assert all(map(torch.equal, names["fd"].execute(inputs), fd.execute(inputs)))


@pytest.mark.parametrize(
    ("fusion", "reference"),
    [
        (lambda ops, x: ops.where((x > 0) & ~(x >= 1) | (x == -1), x, 2.0), lambda x: x.where((x > 0) & (x < 1), 2.0)),
        (lambda ops, x: ops.logical_and(x <= 0.5, x != 0), lambda x: (x <= 0.5) & (x != 0)),
        (lambda ops, x: ops.clamp(x, -0.5, 0.25), lambda x: x.clamp(-0.5, 0.25)),
        (lambda ops, x: ops.clamp(x, max_val=0.25), lambda x: x.clamp(max=0.25)),
        (lambda ops, x: ops.clamp(x, 0), lambda x: x.clamp(0)),
        (
            lambda ops, x: ops.gelu_backward(x, x, approximate="tanh"),
            lambda x: torch.ops.aten.gelu_backward(x, x, approximate="tanh"),
        ),
        (lambda ops, x: ops.max(x, [-1, 0], keepdim=True), lambda x: x.amax([0, 2], keepdim=True)),
        (lambda ops, x: ops.min(x), torch.min),
        (lambda ops, x: ops.reshape(x, [-1, 3, 2]), lambda x: x.reshape(-1, 3, 2)),
        (lambda ops, x: ops.squeeze(x, [1]), lambda x: x.squeeze(1)),
        (lambda ops, x: ops.slice(x, [1, 0, 0], [99, 1, -1], [1, 1, 2]), lambda x: x[1:, :, :-1:2]),
        (lambda ops, x: ops.reshape(x, [ops.at(x.shape(), -1), -1]), lambda x: x.reshape(6, 4)),
        (lambda ops, x: ops.reshape(x, ops.tensor_sizes(x)[::-1]), lambda x: x.reshape(6, 1, 4)),
        (lambda ops, x: ops.stride_order(x, []), lambda x: x),
        (lambda ops, x: ops.pad(x, [-1, 2, x.size(1), 0], 0.5), lambda x: F.pad(x, [-1, 2, 1, 0], value=0.5)),
        (lambda ops, x: ops.mod(ops.cast(x * 9, INT), 4), lambda x: (x * 9).long().fmod(4)),
        (lambda ops, x: ops.welford(x, [0, 2])[1], lambda x: (x - x.mean()).square().sum([0, 2])),
    ],
)
def test_an_op_means_what_pytorch_s_does_and_prints_as_python(fusion, reference):
    x, names = torch.randn(4, 1, 6), {}
    fd = define(fusion, x)
    exec(repr(fd), names)
    assert str(names["fd"]) == str(fd)
    torch.testing.assert_close(fd._graph_for([x]).evaluate([x]), [reference(x)])


@pytest.mark.parametrize(("stride_order", "strides"), [([2, 1, 0], (12, 4, 1)), ([0, 2, 1], (1, 8, 2))])
def test_stride_order_counts_from_the_innermost_axis(stride_order, strides):
    with FusionDefinition() as fd:
        fd.add_output(-fd.define_tensor([2, 3, 4]), stride_order)
    assert fd._graph.evaluate([torch.ones(2, 3, 4)])[0].stride() == strides


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda fd, x: fd.ops.matmul(x, x), "K is 8 in the first operand .* but 4"),
        (lambda fd, x: x + fd.define_tensor([3]), "do not broadcast"),
        (lambda fd, x: fd.ops.linear(x, fd.define_tensor([4, 8], dtype=HALF)), "BFloat16 and Half"),
        (lambda fd, x: fd.ops.permute(x, [0, 0]), "distinct axes"),
        (lambda fd, x: fd.ops.permute(x, [0]), "each of T0's 2 axes"),
        (lambda fd, x: fd.ops.broadcast(x, [True, False]), "one False for each"),
        (lambda fd, x: fd.ops.broadcast_in_dim(x, [5, 8], [0, 1]), "does not expand"),
        (lambda fd, x: fd.ops.sum(x, 2), "from 0 to 1"),
        (lambda fd, x: fd.ops.cast(x, torch.float16), "must be a DataType"),
        (lambda fd, x: fd.ops.gelu(x, approximate="fast"), "none"),
        (lambda fd, x: fd.ops.where(x, x, 0.0), "condition must be Bool"),
        (lambda fd, x: x if x > 0 else -x, "fd.ops.where"),
        (lambda fd, x: (x > 0) & 2, "& takes Bool operands"),
        (lambda fd, x: fd.ops.clamp(x), "min_val, max_val or both"),
        (lambda fd, x: fd.ops.max(fd.define_tensor([0, 2]), 0), "no element"),
        (lambda fd, x: fd.ops.reshape(x, [5, -1]), "does not reshape"),
        (lambda fd, x: fd.ops.reshape(x, [-1, -1]), "at most one -1"),
        (lambda fd, x: fd.ops.squeeze(x, [0]), "must have size 1"),
        (lambda fd, x: fd.ops.slice(x, [0], [2]), "each of T0's 2 axes"),
        (lambda fd, x: fd.ops.slice(x, [0, 0], [2, 2], [1, 0]), "positive stride"),
        (lambda fd, x: fd.add_output(x, [0, 0]), "permutation of 2 axes"),
        (lambda fd, x: fd.ops.softmax(x), "fd.ops.softmax is not supported"),
        (lambda fd, x: fd.ops.sdpfa_fwd(x, x, x), "fd.ops.sdpfa_fwd is not supported"),
        (lambda fd, x: fd.ops.scaled_mm(x, x, x, x, alpha=None), "nvFuser's op of that name"),
        (lambda fd, x: fd.ops.reshape(x, [fd.define_scalar(2.0), -1]), "integer scalars"),
        (lambda fd, x: fd.ops.expand(x, [2, 4, 8]), "broadcast_in_dim adds axes"),
        (lambda fd, x: fd.ops.cat([x, fd.ops.permute(x, [1, 0])]), "differ in axis 1"),
        (lambda fd, x: fd.ops.pad(x, [1]), "a pair for each"),
        (lambda fd, x: fd.ops.index_select(x, x, 0), "must be Int or Int32"),
        (lambda fd, x: x.shape().at(2), "no entry 2"),
        (lambda fd, x: fd.define_vector([2], FLOAT), "DataType.Int"),
        (lambda fd, x: fd.define_tensor([2], sizes=[2]), "either shape, or sizes"),
        (lambda fd, x: fd.add_output(x, -x), "alias_input must be an input"),
        (lambda fd, x: fd.add_output(-x, x), "must be BFloat16 of rank 2, not Float"),
        (lambda fd, x: fd.ops.add(x), "takes 2 operands"),
        (lambda fd, x: fd.ops.add(x, torch.ones(8)), "from_pytorch"),
        (lambda fd, x: fd.ops.neg(fd.define_tensor([2], dtype=DataType.Bool)), "not defined on Bool"),
        (lambda fd, x: fd.add_output(fd.define_scalar(1.0)), "is a scalar"),
        (lambda fd, x: fd.define_tensor([-2]), "-1 or at least 0"),
        (lambda fd, x: fd.define_tensor([2, 2], [True]), "2 entries"),
        (lambda fd, x: FusionDefinition().ops.relu(x), "another FusionDefinition"),
        (lambda fd, x: FusionDefinition().define_tensor([2]), "inside its `with"),
        (lambda fd, x: fd.execute([]), "not been completed"),
    ],
)
def test_a_mistake_gets_a_clear_error(mistake, message):
    with FusionDefinition() as fd:
        x = fd.define_tensor([4, 8], dtype=BF16)
        with pytest.raises(DefinitionError, match=message):
            mistake(fd, x)


def test_a_fusion_needs_an_output():
    with FusionDefinition() as fd:
        fd.define_tensor([4])
    with pytest.raises(DefinitionError, match="no output"):
        fd.execute([torch.ones(4)])


def test_an_input_may_be_given_by_an_example_s_sizes():
    with FusionDefinition() as fd:
        fd.define_tensor(sizes=[1, 4], strides=[4, 1])
        fd.define_tensor(sizes=[1, 4], strides=[4, 1], dtype=HALF, static_sizes=True)
    assert str(fd).startswith("fusion(T0: Float[1, ?], T1: Half[1, 4])")


def test_a_vector_input_is_one_list():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        fd.add_output(fd.ops.reshape(x, fd.define_vector(2)))
    x = torch.randn(12)
    program = fd.compile([x, [3, 4]])
    for shape in [3, 4], [4, 3], [-1, 2]:
        for (result,) in fd.execute([x, shape]), program(x, shape), program.simulate(x, shape):
            assert torch.equal(result, x.view(shape))
    with pytest.raises(InputError, match=r"takes 3 inputs .* but 1"):
        program(x)
    with pytest.raises(InputError, match=r"takes 3 inputs .* but 4"):
        fd.execute([x, [1, 3, 4]])


def test_a_size_in_the_maths_follows_the_inputs_and_compiles_once(device):
    def fusion(ops, x, w):
        return ops.linear(x, w) * ops.reciprocal(ops.cast(x.size(1), FLOAT))

    fd, kernels = define(fusion, normal(device, 16, 64), normal(device, 16, 64)), set()
    params = MatmulParams(cta_tile=(64, 16, 64), stages=2, cluster=(1, 1), persistent=False, smem_epilogue=False)
    for k in 64, 56:
        x, w = normal(device, 16, k), normal(device, 16, k)
        assert_right(fd.execute([x, w], params=params)[0], x.double() @ w.double().T / k, k)
        kernels.add(fd.last_cuda_code())
    assert len(kernels) == 1


def test_squeeze_expanded_drops_only_an_axis_that_repeats():
    x = torch.randn(1, 3)
    fd = define(lambda ops, x: ops.squeeze(ops.exp(x), [0], squeeze_expanded=True), x)
    torch.testing.assert_close(fd.execute([x.expand(4, 3)]), [x[0].exp()])
    with pytest.raises(InputError, match=r"axis 0 of T1, of shape \[4, 3\], is not known to"):
        fd.execute([torch.randn(4, 3)])


def test_a_slice_that_is_normalised_already_must_lie_within():
    fd = define(lambda ops, x: ops.slice(x, [1], [4], manual_normalization=True), x := torch.arange(4.0))
    assert fd.execute([x])[0].tolist() == [1, 2, 3]
    with pytest.raises(InputError, match="0 <= start <= end <= size"):
        fd.execute([x[:3]])


def overwriting(outputs):
    with FusionDefinition() as fd:
        outputs(fd, fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1]))
    return fd


def test_an_overwritten_input_is_returned_with_its_new_values(device):
    def outputs(fd, x, y):
        fd.add_output(total := x + y, alias_input=x)
        fd.add_output(fd.ops.permute(x, [1, 0]), y)
        for output in x, total, -x:
            fd.add_output(output)

    x, y = torch.randn(2, 3, 3, device=device)
    old_x, old_y = x.clone(), y.clone()
    returned, total, negated = overwriting(outputs).execute([x, y])
    assert returned is x and total is x
    torch.testing.assert_close([x, y, negated], [old_x + old_y, old_x.T, -old_x])


def test_an_overwrite_that_is_unclear_is_refused():
    def viewed(fd, x, y):
        fd.add_output(x + y, x)
        fd.add_output(fd.ops.permute(x, [1, 0]))

    x, y, added = torch.ones(3, 3), torch.ones(3, 3), overwriting(lambda fd, x, y: fd.add_output(x + y, x))
    with pytest.raises(DefinitionError, match="T3 is a view of T0, which alias_input overwrites"):
        overwriting(viewed).execute([x, y])
    for narrow in x[:1], x[:1].expand(3, 3):
        with pytest.raises(InputError, match="needs that shape and no expanded axis"):
            added.execute([narrow, y])
    with pytest.raises(DefinitionError, match="overwrites an input, which only"):
        added.compile([x, y])
    assert torch.equal(x, y)


class Negation(FusionDefinition):
    def definition(self):
        self.add_output(self.ops.neg(self.define_tensor([-1])))


def test_a_subclass_defines_itself_and_may_not_schedule():
    class Scheduled(Negation):
        def schedule(self):
            self.sched.split()

    assert Negation().execute([torch.ones(1)])[0].item() == -1
    with pytest.raises(DefinitionError, match="schedule is not supported"):
        Scheduled().execute([torch.ones(1)])
    assert Scheduled().execute([torch.ones(1)], override_user_schedule=True)[0].item() == -1


def test_execute_takes_the_keywords_that_change_no_result(device):
    options = {"_enable_options": ["fuse_matmul"], "_disable_options": None, "profile": False}
    assert Negation().execute([torch.ones(1, device=device)], device=device, **options)[0].item() == -1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fd, xs: fd.execute(xs, profile=True), "does not support profile=True"),
        (lambda fd, xs: fd.execute(xs, _disable_options=["fma"]), r"may hold only .* not \['fma'\]"),
        (lambda fd, xs: fd.execute(xs, _enable_options=True), "must be a list of names"),
        (lambda fd, xs: fd.execute(*xs, *xs), "must be one list"),
        (lambda fd, xs: fd.compile(*xs, *xs), "must be one list"),
        (lambda fd, xs: fd.execute(xs, device=0), "device is cuda:0, but an input is on cpu"),
        (lambda fd, xs: fd.execute(xs, param=None), "no keyword param;"),
        (lambda fd, xs: fd.last_cuda_code(), "has not run"),
        (lambda fd, xs: fd.cuda_code_for(xs), "no kernel to print(.|\n)*neg"),
        (lambda fd, xs: fd.last_repro_script(), "save_repro_inputs=True"),
    ],
)
def test_a_call_of_nvfuser_s_that_cannot_be_met_says_why(call, message):
    with pytest.raises(InputError, match=message):
        call(Negation(), [torch.ones(1)])


@pytest.mark.parametrize(
    ("fusion", "expected"),
    [
        (lambda ops, x: x < 300, [True, True, True]),
        (lambda ops, x: x == 300, [False, False, False]),
        (lambda ops, x: ops.clamp(x, -300, 300), [-100, 44, 100]),
        (lambda ops, x: ops.clamp(x, 0.0, 1e30), [0, 44, 100]),
        (lambda ops, x: ops.maximum(x, -200), [-100, 44, 100]),
        (lambda ops, x: ops.minimum(x, 200), [-100, 44, 100]),
        (lambda ops, x: ops.threshold(x, 300, 1), [1, 1, 1]),
        (lambda ops, x: ops.threshold(x, float("inf"), 1), [1, 1, 1]),
        (lambda ops, x: ops.threshold(x, 44.5, 300), [127, 127, 100]),
    ],
)
def test_a_number_beyond_an_integer_s_range_does_not_wrap_round(fusion, expected, device):
    x = torch.tensor([-100, 44, 100], dtype=torch.int8, device=device)
    assert define(fusion, x).execute([x])[0].tolist() == expected


def test_a_copy_that_is_an_output_has_memory_of_its_own():
    def fusion(ops, x, y):
        p = ops.matmul(x, x) * ops.set(y)
        return ops.set(y), ops.permute(ops.cast(y, FLOAT), [1, 0]), ops.set(x), p, ops.set(p)

    x, y = normal("cpu", 16, 16), torch.randn(16, 16)
    fd = define(fusion, x, y)
    outputs = fd.execute([x, y])
    assert len({tensor.data_ptr() for tensor in (x, y, *outputs)}) == 7
    assert all(map(torch.equal, outputs, [y, y.T, x, outputs[4], outputs[3]]))
    assert len(fd.compile([x, y]).kernels) == 1


def test_a_subclass_prints_before_it_runs_and_survives_a_failure():
    class Failing(Negation):
        fails = True

        def definition(self):
            super().definition()
            assert "neg" in str(self)
            if self.fails:
                raise KeyError("mine")

    assert "neg(T0)" in str(Negation()) and "fd.ops.neg(tv0)" in repr(Negation())
    fd = Failing()
    for _ in range(2):
        with pytest.raises(KeyError, match="mine"):
            fd.execute([torch.ones(1)])
    fd.fails = False
    assert fd.execute([torch.ones(1)]) == [-1]


def test_a_step_that_pytorch_rejects_is_named():
    x, index = torch.ones(3), torch.tensor([3])
    with pytest.raises(InputError, match="is out of range for a tensor of"):
        define(lambda ops, x, index: ops.index_select(x, index, 0), x, index).execute([x, index])


def test_a_product_that_lacks_tf32_says_so_everywhere():
    fd = define(lambda ops, x: ops.matmul(ops.relu(x), x), x := torch.ones(8, 8))
    program = fd.compile([x])
    assert "tf32=True" in program.explain() and "tf32=True" in program.unfused[-1]
    with pytest.raises(ScheduleError, match=r"matmul.* pass tf32=True"):
        fd.execute([x], strict=True)


def test_a_repro_script_keeps_what_the_call_depends_on():
    with FusionDefinition() as fd:
        x, index = fd.define_tensor([-1, -1]), fd.define_tensor([-1], dtype=INT)
        fd.add_output(fd.ops.index_select(x, index, 0) * fd.define_vector(1).at(0))
        fd.define_tensor([-1, -1], dtype=DataType.Float4_e2m1fn_x2)
        fd.define_tensor([-1, -1], dtype=DataType.Float8_e4m3fn)
    inputs = [torch.ones(13)[1:].view(3, 4), torch.arange(50) % 3, [np.int64(2)], *quantize_nvfp4(torch.ones(8, 64))]
    options = {"params": MatmulParams(cta_tile=(128, 128, 64), mma_macro="Hopper_64_128_16"), "tf32": True}
    fd.execute(inputs, save_repro_inputs=True, **options)
    exec(fd.last_repro_script(), names := {})
    made = names["inputs"]
    assert names["fd"]._compilers.keys() == fd._compilers.keys()
    assert (made[0].data_ptr() % 16, made[2], made[3].dtype) == (4, [2], torch.float4_e2m1fn_x2)
    assert made[4].float().min() >= 0
