"""The interface that docs/api.md promises, written out. A later release may add to it, and take nothing away."""

import inspect
import json
import operator
import subprocess
import sys
import tomllib
from typing import Never
from unittest.mock import Mock

import pytest
import torch
import typer
from helpers import ROOT, workload

import matweld
from matweld import DataType, FusionDefinition, MatmulParams, analysis
from matweld.cli import workload_csv, workloads
from matweld.cli.app import app
from matweld.cli.commands.showing import PrintForm
from matweld.codegen.target import TARGETS
from matweld.runtime.kernel import GemmKernel


def listed(text):
    """Entries stand between semicolons, and may be wrapped."""
    return {" ".join(entry.split()) for entry in text.split(";")} - {""}


def words(text):
    return set(text.split())


def spelled(name, function):
    """A parameter of the type Never takes nothing, and is there only for a better error."""
    declared = inspect.signature(function).parameters.values()
    params = [x.replace(annotation=x.empty) for x in declared if x.annotation != Never]
    return f"{name}{inspect.Signature(params)}"


# Python

NAMES = """
    fuse Fused FusionDefinition Value DataType from_nvfuser Program Kernel MatmulParams backend_report BackendReport
    Profile TensorView
    scaled_mm quantize_activations quantize_weights quantize_nvfp4 analysis __version__
    MatweldError DefinitionError InputError ScheduleError SimulationError CudaError BankConflictWarning
"""
ANALYSIS_NAMES = "bank_conflicts wavefronts BankReport load LoadedKernel TensorMap"
FUNCTIONS = """
    fuse(function=None, /, *, params=None, strict=False, tf32=None, batch_invariant=False, autotune=False);
    from_nvfuser(fd);
    backend_report();
    scaled_mm(a, b, a_scale, b_scale, *, offs=None, out_dtype=torch.bfloat16, batch_invariant=False);
    quantize_activations(x); quantize_weights(w); quantize_nvfp4(x);
    bank_conflicts(instruction, addresses=None, *, index=None, layout=None, element_bytes=None, sources=None);
    wavefronts(instruction, addresses, *, sources=None);
    load(source, kernel=None, grid=None, block=None, args=None, dynamic_smem=None, *, cluster=None, arch=None, flags=(),
        like=None)
"""
PARAMS = """
    mma_macro cta_tile warp_tile stages operand_swizzle cluster tile_group stmatrix epilogue_swizzle split_k
"""
SWITCHES = """
    warp_specialized pingpong persistent dependent_launch smem_epilogue smem_inputs evict_outputs evict_weights swap_ab
    stream_k dynamic_tiles fuse_prologue pipelined_inputs
"""
DATA_TYPES = "Double Float Half BFloat16 Float8_e4m3fn Float8_e5m2 Float4_e2m1fn_x2 Int Int32 Short Char Byte Bool"
MEMBERS = {
    "fd": """
        ops;
        define_tensor(shape=None, contiguity=False, dtype=DataType.Float, is_cpu=False, stride_order=(), *, sizes=None,
            strides=None, static_sizes=False);
        from_pytorch(tensor, static_sizes=False);
        define_scalar(value=None, dtype=None);
        define_vector(values=None, dtype=DataType.Int, *, size=None);
        add_output(output, stride_order=None, alias_input=None);
        compile(inputs, *, arch=None, params=None, strict=False, watchdog=False, tf32=None, batch_invariant=False,
            autotune=False);
        precompile(inputs, sizes, *, axes=None, arch=None, workers=None, params=None, strict=False, tf32=None,
            batch_invariant=False, autotune=False);
        execute(inputs, *, params=None, strict=False, tf32=None, batch_invariant=False, autotune=False, **keywords);
        validate(inputs, reference_outputs=None, device=None, **keywords);
        fusion; fec; fusion_ir(); last_repro_script(); repro_script_for(inputs=None);
        last_cuda_code(intrinsic_code=False); cuda_code_for(inputs, intrinsic_code=False);
        last_scheduled_fusion_ir(tensor_transforms=False); scheduled_fusion_ir_for(inputs, tensor_transforms=False)
    """,
    "value": "dtype; ndim; size(dim); shape()",
    "fused": """
        __call__(*args, **kwargs);
        precompile(inputs, sizes, *, axes=None, kwargs=None, arch=None, workers=None);
        compile(inputs, *, arch=None, params=None, strict=None, watchdog=False, tf32=None, batch_invariant=None,
            autotune=None)
    """,
    "program": """
        __call__(*inputs); simulate(*inputs); explain(verbose=False); unfused; kernels; copy_kernels; backward;
        export(name, out='.'); profile(*inputs)
    """,
    "profile": "timelines; card; microseconds; timed_microseconds; overhead; save_picture(path); save_trace(path)",
    "kernel": "name; params; ir; cuda; ptx; sass; cubin; resources; bank_conflicts(); check()",
    "resources": "registers; spill_bytes; smem_bytes; threads; warnings",
    "params": ";".join(words(PARAMS + SWITCHES)),
    "backend_report": "programs; unfused",
    "bank_report": """
        accesses; conflicts; exempt; unanalysed; fixes; wavefronts; ideal_wavefronts; max_ways; is_clean; sampled;
        plot(path); to_dict()
    """,
    "access": "instruction; buffer; line; where; write; ways; wavefronts; ideal_wavefronts; worst",
    "worst": "addresses; sources; width; phase_lanes; phase_wavefronts; collisions",
    "collision": "phase; bank; lanes; words; in_source; wavefronts",
    "exempt": "instruction; buffer; line; where; write; reason",
    "fix": "description; changes; report",
    "simulation_error": "kind; lines",
}
# matweld's own modules use these. docs/api.md names them as outside the promise.
NOT_PROMISED = {"params": "given", "access": "label", "exempt": "label", "worst": "of", "collision": "severity"}
OPERATORS = """
    add radd sub rsub mul rmul truediv rtruediv pow rpow matmul neg abs eq ne lt le gt ge and rand or ror invert
"""
# These take only operands, by position.
POSITIONAL_OPS = """
    add sub mul div truediv pow square maximum minimum neg abs sign floor ceil round trunc where reciprocal sqrt rsqrt
    exp exp2 expm1 log log2 log1p erf tanh sigmoid relu leaky_relu silu hardswish mish tanh_gelu
    tanh_gelu_backward silu_backward mish_backward sigmoid_backward tanh_backward threshold_backward
    eq ne lt le gt ge logical_not logical_and logical_or bitwise_not bitwise_and bitwise_or bitwise_xor
    sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh erfc erfinv lgamma log10 fmod remainder frac
    isfinite isinf signbit isposinf isneginf
    sinc logit hypot logaddexp logaddexp2 xlogy fmax fmin copysign heaviside floor_divide div_rn
"""
OTHER_OPS = """
    matmul(a, b); linear(input, weight, bias=None); quantize_activations(arg);
    scaled_mm(a, b, a_scale, b_scale, out_dtype=DataType.BFloat16, *, offs=None); grouped_mm(mat1, mat2, offsets);
    cast(arg, dtype); set(arg); segment_set(arg); isnan(arg); mod(*args);
    clamp(arg, min_val=None, max_val=None); threshold(arg, threshold, value);
    gelu(arg, approximate='none'); gelu_backward(grad, arg, approximate='none');
    sum(arg, dims=None, keepdim=False, dtype=None, *, dim=None);
    max(arg, dims=None, keepdim=False, dtype=None, *, dim=None);
    min(arg, dims=None, keepdim=False, dtype=None, *, dim=None);
    var(arg, dims, correction=1, keepdim=False); var_mean(arg, dims, correction=1, keepdim=False); welford(arg, dims);
    permute(arg, dims); reshape(arg, new_shape); expand(arg, shape); stride_order(arg, stride_order);
    broadcast(arg, is_broadcast_dim); broadcast_in_dim(arg, shape, broadcast_dims);
    squeeze(arg, dims, squeeze_expanded=False);
    slice(arg, start_indices, end_indices, strides=None, manual_normalization=False);
    size(arg, dim); shape(arg); tensor_sizes(arg); at(arg, index);
    cat(tensors, dim=0, manual_padding=False); pad(arg, pad_widths, value=None); triu(arg, diagonal=0);
    argmax(arg, dim=-1); argmin(arg, dim=-1); logsumexp(arg); cross_entropy(arg, target);
    index_select(arg, index, dim); take_along_axis(arg, index, dim);
    embedding_fwd(input, weight, padding_idx=None, max_norm=None, norm_type=None, scale_grad_by_freq=None, sparse=None);
    full(shape, fill_value, dtype); iota(length, start=None, step=None, dtype=DataType.Int)
"""


def test_names():
    assert (set(matweld.__all__), set(analysis.__all__)) == (words(NAMES), words(ANALYSIS_NAMES))
    assert set(DataType.__members__) == words(DATA_TYPES) and DataType.Null is None


def test_functions():
    found = {name: getattr(module, name) for module in (matweld, analysis) for name in module.__all__}
    assert {spelled(name, x) for name, x in found.items() if inspect.isfunction(x)} == listed(FUNCTIONS)


def test_constructors():
    assert spelled("", FusionDefinition) == "()"
    fields = inspect.signature(MatmulParams).parameters.values()
    assert {(x.name, x.kind.name, x.default) for x in fields} == {
        (name, "KEYWORD_ONLY", None) for name in words(PARAMS + SWITCHES)
    }


def test_errors():
    errors = [getattr(matweld, name) for name in words(NAMES) if name.endswith("Error")]
    assert all(issubclass(error, matweld.MatweldError) for error in errors)
    assert issubclass(matweld.BankConflictWarning, UserWarning)


@pytest.fixture(scope="module")
def instances():
    work = workload(64, 64, 64)
    program = work.definition().compile(work.inputs("meta"))
    with FusionDefinition() as fd:
        fd.add_output(value := fd.define_tensor([-1]))
    report = analysis.bank_conflicts("cp.async.cg.b128", index="lane + lane / 8")
    return {
        "fd": fd,
        "value": value,
        "fused": matweld.fuse(lambda x: x),
        "program": program,
        "profile": matweld.Profile([], "", 1.0, 1.0),
        "kernel": program.kernels[0],
        "resources": program.kernels[0].resources,
        "params": MatmulParams(),
        "backend_report": matweld.backend_report(),
        "bank_report": report,
        "access": report.accesses[0],
        "worst": report.accesses[0].worst,
        "collision": report.accesses[0].worst.collisions[0],
        "exempt": program.kernels[0].bank_conflicts().exempt[0],
        "fix": report.fixes[0],
        "simulation_error": matweld.SimulationError(""),
    }


@pytest.mark.parametrize("kind", MEMBERS)
def test_members(instances, kind):
    x, hidden = instances[kind], words(NOT_PROMISED.get(kind, "")) | set(dir(Exception))
    names = {name for name in dir(x) if not name.startswith("_") or name == "__call__"} - hidden
    found = {spelled(name, getattr(x, name)) if inspect.ismethod(getattr(x, name)) else name for name in names}
    assert found == listed(MEMBERS[kind])


def test_a_fused_module_is_a_module():
    fused = matweld.fuse(torch.nn.Linear(8, 8))
    assert isinstance(fused, matweld.Fused) and isinstance(fused, torch.nn.Module)


def test_operators():
    known = {f"__{side}{name.rstrip('_')}__" for name in operator.__all__ for side in ("", "r")}
    assert {name.strip("_") for name in known & vars(matweld.Value).keys()} == words(OPERATORS)


def test_ops():
    ops = FusionDefinition().ops
    methods = {name for name in dir(ops) if inspect.ismethod(getattr(ops, name))}
    assert set(dir(ops)) - methods == words(POSITIONAL_OPS)
    assert {spelled(name, getattr(ops, name)) for name in methods} == listed(OTHER_OPS)


def test_the_names_of_the_command_and_the_backend():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert list(project["scripts"]) == list(project["entry-points"]["torch_dynamo_backends"]) == ["matweld"]


def test_an_import_loads_nothing_that_only_the_command_needs():
    script = "import sys, matweld; print(*sys.modules)"
    loaded = words(subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout)
    assert "matweld" in loaded and not loaded & {"rich", "typer", "matplotlib"}


# The command

FUSION_FLAGS = " ".join(
    [
        "file --mnk --batch --groups --routing --dtype --layout --epilogue --out-dtype --arch",
        *(f"--{name}" for name in words(PARAMS)),
        *(f"--{name} --no-{name}" for name in words(f"{SWITCHES} batch-invariant autotune")),
    ]
).replace("_", "-")
LAUNCH_FLAGS = "--kernel --grid --block --args --dynamic-smem --nvcc-flags --triton --no-triton"
COMMANDS = {
    "run": f"--simulate --json {FUSION_FLAGS}",
    "print": f"--form {FUSION_FLAGS}",
    "explain": f"--verbose --json {FUSION_FLAGS}",
    "banks": f"--plot --json {LAUNCH_FLAGS} {FUSION_FLAGS}",
    "access": "instruction --addresses --index --layout --element-bytes --sources --plot --json",
    "check": f"--protocol --json {LAUNCH_FLAGS} {FUSION_FLAGS}",
    "bench": f"--only --seconds --back-to-back --json {FUSION_FLAGS}",
    "export": f"--name --out --json {FUSION_FLAGS}",
    "profile": f"--plot --trace --json {FUSION_FLAGS}",
    "compare": f"--with --json {FUSION_FLAGS}",
    "tune": f"--only --json {FUSION_FLAGS}",
    "selftest": "--arch --simulate --only --json",
    "demo": "",
}
EPILOGUES = """
    matmul bias bias_relu bias_gelu bias_gelu_tanh bias_gelu_tanh_aux dgelu_tanh dgelu_tanh_dbias bias_residual
    bias_gate_residual residual_squares relu_squared swiglu scale_a gelu_a lora int8_weights int8_swiglu
    cross_entropy
    gather gather_swiglu expert_bias weight_gradient gather_weight_gradient
    blockwise rowwise blockwise_swiglu blockwise_swiglu_quantized
"""


def flags_of(command):
    return {flag for param in command.params for flag in (*param.opts, *param.secondary_opts)}


def test_commands_and_flags():
    group = typer.main.get_command(app)
    assert flags_of(group) == {"--version"}
    assert {name: flags_of(x) for name, x in group.commands.items()} == {x: words(COMMANDS[x]) for x in COMMANDS}


def test_the_values_of_flags():
    assert set(workloads.OPS) == words(EPILOGUES)
    assert set(workloads.DTYPES) == words("bf16 bfloat16 fp16 float16 tf32")
    assert set(workloads.SCALED_DTYPES) == words("e4m3 float8_e4m3fn e5m2 float8_e5m2 nvfp4")
    assert set(workloads.OUTPUT_DTYPES) == words("bf16 bfloat16 fp16 float16 tf32 fp32 float32")
    assert set(workloads.LAYOUTS) == words("TN TT NT NN")
    assert set(TARGETS) == words("sm_80 sm_86 sm_87 sm_89 sm_90a sm_100a sm_103a sm_110a sm_120a sm_121a")
    assert set(PrintForm) == words("maths ir cuda ptx sass")


def test_the_columns_of_a_csv_file():
    assert set(workload_csv.COLUMNS) == words("m n k")
    assert set(workload_csv.OPTIONAL_COLUMNS) == words("name op dtype layout group batch out_dtype groups routing")


# The JSON

SMALL = "--mnk", "40,48,32"
OUTPUT = "ok error eager_error bound"
BANK_REPORT = "is_clean max_ways wavefronts ideal_wavefronts accesses exempt unanalysed fixes"
ACCESS = {
    "accesses": "instruction buffer line write ways wavefronts ideal_wavefronts worst",
    "worst": "addresses sources width phase_lanes phase_wavefronts collisions",
    "collisions": "phase bank lanes words in_source",
    "fixes": "description changes wavefronts",
}
SKIPPED = "instruction buffer line write reason"
STEPS = {
    "gemm": "kernel fused notes source_line m n k batches layout predicted_microseconds estimate choices runners_up"
    " parts passed_over groups cut",
    "plain": "kernel fused notes source_line",
    "copy": "tensor reason kernel",
    "pytorch": "op reason source_line",
    "empty": "op",
}
EVERY_STEP = """
import torch
from matweld import FusionDefinition
inputs = [torch.empty(size, device="meta").half() for size in [(200, 33), (33, 200), (0, 33)]]
with FusionDefinition() as fd:
    a, b, nothing = map(fd.from_pytorch, inputs)
    fd.add_output(fd.ops.lgamma(fd.ops.sum(a @ b, 0)))
    fd.add_output(nothing @ b)
"""


def objects(value, name="report"):
    """The keys of each object, with the key that it stands under. Those of the names left out are data."""
    if isinstance(value, list):
        for entry in value:
            yield from objects(entry, name)
    elif isinstance(value, dict) and name not in ("params", "changes", "versions", "skipped", "failed"):
        yield name, frozenset(value)
        for key, entry in value.items():
            yield from objects(entry, key)


@pytest.fixture
def assert_keys(command):
    def check(*args, **expected):
        found = set(objects(json.loads(command(*args, "--json")[1])))
        assert found == {(name, frozenset(keys.split())) for name, keys in expected.items()}

    return check


def test_the_json_of_run(assert_keys):
    assert_keys("run", *SMALL, "--simulate", report="ok arch card unfused outputs", outputs=OUTPUT)


def test_the_json_of_check(assert_keys, monkeypatch):
    monkeypatch.setattr(GemmKernel, "check", Mock(side_effect=matweld.SimulationError("a race", "race", (1,))))
    assert_keys("check", *SMALL, report="ok arch fault unfused outputs", outputs=OUTPUT, fault="kind lines message")


def test_the_json_of_banks(assert_keys):
    flags = "--arch=sm_90a", "--mnk=128,128,64", "--cta-tile=128,128,64", "--stmatrix=x4", "--epilogue-swizzle=0"
    keys = {"report": "ok arch kernels unfused", "kernels": f"kernel {BANK_REPORT}", "exempt": SKIPPED}
    assert_keys("banks", *flags, **keys, **ACCESS)


def test_the_json_of_access(assert_keys):
    copy, by_lines = ("access", "cp.async.cg.b128", "--index"), {"collisions": f"{ACCESS['collisions']} wavefronts"}
    assert_keys(*copy, "lane + lane / 8", report=f"ok {BANK_REPORT}", **ACCESS | by_lines)
    assert_keys(*copy, "0", report=f"ok {BANK_REPORT}", unanalysed=SKIPPED)


def test_the_json_of_explain(command, tmp_path):
    (tmp_path / "fusion.py").write_text(EVERY_STEP)
    report = json.loads(command("explain", tmp_path / "fusion.py", "--json")[1])
    steps = {step.pop("kind"): step for step in report["steps"]}
    assert set(report) == words("ok arch steps")
    assert {kind: set(step) for kind, step in steps.items()} == {kind: words(keys) for kind, keys in STEPS.items()}
    assert set(steps["gemm"]["choices"][0]) == words("param value forced reason")


def test_the_json_of_selftest(assert_keys):
    flags = "--simulate", "--arch", "sm_80", "--only", "few-rows"
    cases = "name problem ok detail params seconds is_fatal"
    assert_keys("selftest", *flags, report="ok arch card versions seconds cases not_run", cases=cases)


def test_the_json_of_bench(bench_on_the_cpu, assert_keys):
    rows = "name group microseconds peer peer_microseconds speedup tflops error spill_bytes ptxas_warnings max_ways"
    keys = {"report": "ok arch card rows skipped failed", "rows": f"{rows} kernels", "kernels": "kernel params"}
    assert_keys("bench", *SMALL, **keys)


def test_the_json_of_tune(bench_on_the_cpu, races, assert_keys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: "Mock")
    rows = "name group kernel params source microseconds untuned_microseconds seconds"
    assert_keys("tune", *SMALL, report="ok arch card file rows skipped failed", rows=rows)
