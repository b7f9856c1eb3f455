import json
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from exports import CASES, MAIN, Case, build, call_in_cpp, evaluated, interface_of, output_like, raw, symbol_values
from helpers import define
from kinds import SMALL_TILE, integers

import matweld
from matweld import InputError, MatmulParams
from matweld.analysis.simulator.launch import simulate
from matweld.cli import accuracy
from matweld.codegen.cuda import print_cuda
from matweld.codegen.expr import Var
from matweld.codegen.launch import TensorLayout
from matweld.export import write
from matweld.runtime.export.formulas import formulas
from matweld.runtime.export.interface import text
from matweld.runtime.export.outline import KernelCall

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def conditions(own):
    return [demand.condition for demand in (*own.size_demands(), *own.stride_demands())]


def admits(own, values):
    return all(eval(x.replace("&&", "and").replace("/", "//"), {}, values) for x in conditions(own))


def simulated(own, inputs):
    """Runs the export's formulas, not Python's lowering, in the simulator."""
    values = symbol_values(own, inputs)
    outputs = [output_like(own, view, values) for view in own.outline.outputs]
    assert admits(own, values), (conditions(own), values)
    memory = {x.buffer: inputs[i] for i, x in enumerate(own.outline.inputs) if x}
    memory |= {x.buffer: output for x, output in zip(own.outline.outputs, outputs, strict=True)}
    for call in own.outline.calls:
        tensors, layouts = call.tensors if isinstance(call, KernelCall) else call, []
        for x in tensors:
            shape, strides = (tuple(evaluated(n, values) for n in numbers) for numbers in (x.shape, x.strides))
            layouts.append(TensorLayout(x.dtype, shape, strides, evaluated(x.offset, values)))
            memory.setdefault(x.buffer, torch.zeros(layouts[-1].buffer_size, dtype=x.dtype.value))
        buffers = [memory[x.buffer] for x in tensors]
        if isinstance(call, KernelCall):
            simulate(call.kernel, print_cuda(call.kernel), layouts, buffers)
        else:
            source, target = (x.as_strided(y.shape, y.strides, y.offset) for x, y in zip(buffers, layouts, strict=True))
            target.copy_(source)
    return outputs


@pytest.mark.parametrize(
    "case",
    [
        Case("bias_gelu", [(4096, 4096, 4096), (1, 8, 8), (70, 72, 40)], SMALL_TILE),
        Case("dgelu_tanh_dbias", [(300, 200, 1001), (70, 24, 144), (3, 8, 20)], SMALL_TILE),
        Case("gather", [(4096, 512, 512), (70, 24, 64)], dict(cta_tile=(64, 64, 64)), options=dict(groups=3)),
        Case("blockwise", [(512, 512, 512), (3, 16, 48)], dict(cta_tile=(64, 64, 128)), options=dict(dtype="e4m3")),
    ],
    ids=lambda case: case.op,
)
def test_the_formulas_serve_other_sizes_and_padded_outputs(case):
    own = interface_of(case.program("meta"))
    for sizes in case.sizes[1:]:
        inputs = case.inputs(sizes, "cpu")
        verdicts = accuracy.compare(case.workload(sizes).definition(), inputs, simulated(own, inputs))
        assert all(verdict.ok for verdict in verdicts), verdicts


def test_parts_that_kernels_store_in_place_land_in_their_whole():
    def inputs(*rows):
        return [integers("cpu", size, 32) for size in rows]

    def both(ops, x, y, w):
        return ops.cat([ops.linear(x, w), ops.linear(y, w)])

    program = define(both, *inputs(16, 40, 24)).compile(inputs(16, 40, 24), params=MatmulParams(**SMALL_TILE))
    assert any(step.in_place for step in program._gemms)
    x, y, w = given = inputs(7, 9, 40)
    assert torch.equal(simulated(interface_of(program), given)[0], torch.cat([x, y]) @ w.T)


def test_an_exported_row_pass_serves_other_counts_of_rows():
    def inputs(rows):
        return [torch.randint(-2, 3, shape).float() for shape in ((rows, 64), (64,))]

    def sums(ops, x, g):
        centred = x - ops.sum(x, [1], True)
        return centred * g, ops.sum(centred, [0])

    definition, given = define(sums, *inputs(300)), inputs(70)
    exported = simulated(interface_of(definition.compile(inputs(300), strict=True)), given)
    centred = given[0] - given[0].sum(1, keepdim=True)
    assert all(map(torch.equal, exported, [centred * given[1], centred.sum(0)]))


def test_equal_sizes_are_told_apart_and_each_demand_is_the_kernels_own():
    own = interface_of(Case("bias", [(4096, 4096, 4096)]).program("meta"))
    assert conditions(own) == [
        "M >= 1 && M <= 2147418112",
        "N >= 8 && N <= 2147418112 && N % 8 == 0",
        "K >= 1 && K <= 2147418112",
        "in0_stride0 >= K && in0_stride0 % 8 == 0",
        "in1_stride1 >= K && in1_stride1 % 8 == 0",
        "out0_stride0 >= N && out0_stride0 % 8 == 0",
    ]


def test_a_slice_bounds_its_size_from_below():
    inputs = [meta(512, 64), meta(128, 64)]
    fd = define(lambda ops, x, w: ops.linear(ops.slice(x, [0, 0], [100, 64]), w), *inputs)
    for size in interface_of(fd.compile(inputs)).sizes:
        assert (0, 0) not in size.axes or size.least >= 100


def test_a_formula_must_give_every_sample():
    m, n = Var("m"), Var("n")
    symbols = {m: (4096, 3, 77, 1001, 20001), n: (64, 8, 24, 1000, 136)}
    parts = tuple(-(-x // 48) * y for x, y in zip(*symbols.values(), strict=True))
    assert list(map(text, formulas(symbols, {}, [parts, (7,) * 5]))) == ["n * ((m + 47) / 48)", "7"]
    assert formulas(symbols, {}, [(*parts[:-1], parts[-1] + 136)]) is None
    pitch, blocks = (
        {Var("pitch"): tuple(x + 1 for x in (4000, *symbols[m][1:]))},
        tuple(-(-x // 128) for x in symbols[m]),
    )
    assert list(map(text, formulas(symbols, pitch, [blocks]))) == ["(m + 127) / 128"] and not formulas(
        {}, pitch, [blocks]
    )


def test_a_function_keeps_its_names_its_order_and_its_guards():
    def layer(weight, x, int, scale):
        y = F.linear(x, weight, int) * scale
        return y.relu() if x.shape[0] != 77 and x.shape[0] < 1000 else y

    own = interface_of(matweld.fuse(layer).compile([meta(96, 64), meta(32, 64), meta(96), 0.5]))
    names = [x.name for group in own.parameters for x in group if "stride" not in x.name]
    assert names == ["weight", "x", "int_", "scale", "out0", "M", "N", "K", "workspace", "workspace_bytes", "stream"]
    values = dict(N=96, K=64, weight_stride0=64, x_stride0=64, out0_stride0=96)
    assert [m for m in (1, 2, 76, 77, 78, 500, 1000) if admits(own, values | {"M": m})] == [2, 76, 78, 500]


def test_a_number_made_from_a_size_follows_it_or_fixes_it(tmp_path):
    def scaled(x, w):
        return (x @ w.T * x.shape[1] ** -0.5).float().mean(-1)

    header, source = matweld.fuse(scaled).compile([meta(32, 48), meta(96, 48)]).export("scaled", tmp_path)
    assert "[M, 48]" in header.read_text() and "(1 / double(N))" in source.read_text()


@pytest.mark.parametrize(
    "function",
    [lambda x, w: x @ w * (len(x) % 2 + 1), lambda x, w: x[: len(x) // 100 * 100] @ w, lambda x, w: x[1::2] @ w],
    ids=["remainder", "quotient", "step"],
)
@pytest.mark.thinned
def test_a_size_that_the_function_rounds_is_fixed(function):
    own = interface_of(matweld.fuse(function).compile([meta(257, 64), meta(64, 96)]))
    assert [x.name for x in own.size_parameters] == ["N", "K"]


@pytest.mark.parametrize(("n", "condition"), [(3, "n == (int64_t)3"), (3.5, "n == (double)(3.5)")])
def test_a_number_that_the_function_branches_on_keeps_its_value(n, condition, tmp_path):
    fused = matweld.fuse(lambda x, w, n, scale: x @ w * n * scale if n > 2 else x @ w + n)
    for path in fused.compile([meta(32, 64), meta(64, 96), n, 0.5]).export("branch", tmp_path):
        assert condition in path.read_text() and "scale ==" not in path.read_text()


def test_an_export_replaces_only_an_export(tmp_path):
    program = Case("matmul", [(64, 64, 64)], SMALL_TILE).program("meta")
    program.export("mine", tmp_path)
    header, source = program.export("mine", tmp_path)
    header.unlink()
    source.write_text("// my own")
    with pytest.raises(InputError, match=r"mine\.cu is not an export"):
        program.export("mine", tmp_path)
    assert source.read_text() == "// my own" and not header.exists()


def test_ops_in_pytorch_are_refused_by_name(tmp_path):
    program = matweld.fuse(lambda a, b: (a @ b).cumsum(0)).compile([meta(32, 64), meta(64, 32)])
    with pytest.raises(InputError, match=r"cannot be exported.*cumsum"):
        program.export("fused", tmp_path / "new")
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("name", ["", "2x", "a-b", "../up", "int", "expf", "float4", "read", "größe", "a\n", None])
def test_a_name_must_suit_c(name, tmp_path):
    with pytest.raises(InputError, match=r"C function|meaning"):
        Case("matmul", [(64, 64, 64)], SMALL_TILE).program("meta").export(name, tmp_path)


def test_the_command_exports_each_program_of_a_script_and_keeps_its_text_as_text(command, tmp_path):
    (script := tmp_path / "model.py").write_text(
        "import torch, matweld\n"
        "@matweld.fuse\n"
        "def größe(error, ω):\n"
        "    return (error @ ω).relu()  # */ #error ??/ é \\\n"
        "for dtype in torch.half, torch.bfloat16:\n"
        "    größe(torch.ones(32, 64, dtype=dtype), torch.ones(64, 48, dtype=dtype))\n",
        encoding="utf-8",
    )
    code, out, _ = command("export", script, "--name", "mlp", "--out", tmp_path / "a folder", "--json")
    exports = json.loads(out)["exports"]
    assert code == 0 and [x["function"] for x in exports] == ["mlp_0_gr_e", "mlp_1_gr_e_2"]
    header = (tmp_path / "a folder/mlp_0_gr_e.h").read_text()
    assert "const void* error_, int64_t error_stride0" in header and "int64_t M, int64_t N, int64_t K" in header
    (line,) = re.findall(r".*#error.*", header)
    assert line.startswith("//   model.py:4: ") and line.endswith(r"? ?/ \xe9 \ .")
    if shutil.which("gcc"):
        subprocess.run(
            ["gcc", "-std=c99", "-pedantic", "-Wall", "-Werror", "-fsyntax-only", exports[0]["header"]], check=True
        )
    code, _, error = command("export", "--mnk", "64,64,64", "--name", "mm", "--out", script)
    assert code == 2 and "cannot write the export" in error


@needs_nvcc
def test_two_exports_link_and_refuse_what_their_kernels_do_not_take(tmp_path):
    Case("matmul", [(256, 256, 4096)], SMALL_TILE | dict(stream_k=True)).program("meta").export("first", tmp_path)
    Case("matmul", [(256, 256, 256)], dict(cta_tile=(64, 64, 32)), "sm_100a").program("meta").export("second", tmp_path)
    good = dict(a="p", lda=4096, b="p", ldb=4096, c="p", ldc=256, m=256, n=256, k=4096, work="p", size="1 << 30")
    wrong = [
        ("SIZE", dict(n=252)),
        ("SIZE", dict(m=0)),
        ("SIZE", dict(m=1 << 30, lda=1 << 20)),
        ("STRIDE", dict(lda=4088)),
        ("STRIDE", dict(ldc=260)),
        ("POINTER", dict(b="p + 8")),
        ("POINTER", dict(c=0)),
        ("WORKSPACE", dict(size="first_workspace_bytes(256, 256, 4096) - 1")),
        ("WORKSPACE", dict(work="p + 16")),
    ]
    checks = [f"first({', '.join(map(str, (good | x).values()))}, 0) == MATWELD_BAD_{status}" for status, x in wrong]
    checks += [
        "second(p, 64, p, 64, p, 64, 64, 63, 64, 0, 0, 0) == MATWELD_BAD_SIZE",
        "!first_workspace_bytes(-1, 8, 8)",
    ]
    checks += ['strstr(second_last_error(), "N % 8 == 0")']
    main = "".join(f'#include "{x}.h"\n' for x in ("first", "second", "stdio", "string"))
    main += "int main() { char* p = (char*)4096;\n" + "".join(f'printf("%d", !!({x}));\n' for x in checks) + "}"
    assert subprocess.check_output(build(tmp_path, ["first", "second"], main), text=True) == "1" * len(checks)


@pytest.fixture(scope="module")
def results_of_cpp(tmp_path_factory):
    """One C++ program, with all exports in one library, makes every call. Python's outputs are beside its own."""
    folder, calls, results = tmp_path_factory.mktemp("exports"), [], {name: [] for name in CASES}
    for name, case in CASES.items():
        program = case.program("cuda")
        write(own := interface_of(program, name), folder)
        for number, sizes in enumerate(case.sizes):
            given = case.inputs(sizes, "cuda")
            _, inputs = program._resolved(given)
            expected = program._like(own.origin.graph_for, inputs)._run(inputs) if number else program(*given)
            call, outputs = call_in_cpp(folder, own, inputs, f"{name}{number}", is_captured=number == 1)
            calls.append(call)
            results[name] += [(*output, x.cpu()) for output, x in zip(outputs, expected, strict=True)]
    main = MAIN % ("\n".join(f'#include "{name}.h"' for name in CASES), "\n".join(calls))
    subprocess.run(build(folder, CASES, main), check=True, timeout=60)
    return results


@needs_nvcc
@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("name", CASES)
def test_a_cpp_program_gets_pythons_bits_and_leaves_the_padding(name, results_of_cpp):
    assert results_of_cpp[name]
    for path, output, expected in results_of_cpp[name]:
        assert expected.float().nan_to_num().any()
        output.copy_(expected)
        assert np.array_equal(np.fromfile(path, np.uint8), raw(output)), path.name
