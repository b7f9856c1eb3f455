"""The command, and the files that users hand to it."""

import json
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from helpers import EXAMPLE, SMALL_PROBLEM

from matweld import InputError, MatmulParams, __version__
from matweld.cli import accuracy
from matweld.cli.workload_csv import read_workloads
from matweld.cli.workloads import Workload
from matweld.codegen.instructions import wgmma
from matweld.runtime import kernel
from matweld.scheduler.search.rates import RATES


def test_help_and_version(command):
    assert command("--version")[:2] == (0, f"matweld {__version__}\n")
    assert command("run", "-h") == command("run", "--help") and command("-h")[0] == 0


def test_a_file_may_have_a_vector_input(command, tmp_path):
    (tmp_path / "vector.py").write_text("""
import torch, matweld
inputs = [torch.randn(16, 16).half(), [8, 32]]
with matweld.FusionDefinition() as fd:
    x = fd.from_pytorch(inputs[0])
    fd.add_output(fd.ops.reshape(x @ x, fd.define_vector(2)))
""")
    status, out, _ = command("run", tmp_path / "vector.py")
    assert status == 0 and "matches PyTorch" in out


def test_demo(command):
    status, out, _ = command("demo")
    assert status == 0
    assert all(part in out for part in ("gelu(T4)", "mma_macro=", "No bank conflicts", "cubin", "matches PyTorch"))


@pytest.mark.parametrize(
    "source",
    [
        [EXAMPLE],
        [*SMALL_PROBLEM, "--epilogue", "Bias_GELU", "--layout", "nt", "--dtype", "FP16"],
        [*SMALL_PROBLEM, "--dtype", "E5M2", "--batch-invariant"],
    ],
)
def test_run(command, source):
    status, out, _ = command("run", *source, "--json")
    assert status == 0 and [output["ok"] for output in json.loads(out)["outputs"]] == [True]


def test_run_fails_when_the_result_is_wrong(command, monkeypatch):
    real = accuracy.compare
    monkeypatch.setattr(accuracy, "compare", lambda fd, inputs, outputs: real(fd, inputs, [y * 1.01 for y in outputs]))
    status, out, _ = command("run", *SMALL_PROBLEM)
    assert status == 1 and "DIFFERS" in out


def test_json_has_null_for_an_infinite_error(command, monkeypatch):
    real = accuracy.compare
    monkeypatch.setattr(accuracy, "compare", lambda fd, inputs, outputs: real(fd, inputs, [y / 0 for y in outputs]))
    status, out, _ = command("run", *SMALL_PROBLEM, "--json")
    report = json.loads(out)
    assert (status, report["ok"], report["outputs"][0]["error"]) == (1, False, None)


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("maths", "= gelu(T"),
        ("ir", "writes address as stmatrix.x2"),
        ("cuda", "wgmma_m64n24k16("),
        ("ptx", ".target sm_90a"),
    ],
)
def test_print(command, form, expected):
    status, out, _ = command("print", EXAMPLE, "--form", form, "--mma-macro", "Hopper_64_24_16", "--smem-epilogue")
    assert status == 0 and expected in out


def test_each_param_is_a_flag(command):
    flags = "--cta-tile 128x64x32 --stages 3 --no-persistent --cluster 2,1 --stmatrix false --operand-swizzle 32"
    _, out, _ = command("explain", *SMALL_PROBLEM, *flags.split(), "--json")
    forced = {choice["param"]: choice["value"] for choice in json.loads(out)["steps"][0]["choices"] if choice["forced"]}
    assert forced == dict(
        cta_tile=[128, 64, 32], stages=3, persistent=False, cluster=[2, 1], stmatrix=False, operand_swizzle=[32, 32]
    )


def test_banks_exits_with_1_on_a_conflict(command):
    flags = "banks", "--mnk", "512,512,512", "--cta-tile", "128,256,64", "--stmatrix", "x4"
    assert command(*flags)[0] == 0
    status, out, _ = command(*flags, "--epilogue-swizzle", "0", "--json")
    assert status == 1 and json.loads(out)["kernels"][0]["max_ways"] == 8


def test_banks_never_calls_what_pytorch_runs_clean(command, tmp_path):
    (tmp_path / "fusion.py").write_text(
        "import torch\nfrom matweld import *\ninputs = [torch.randn(16, 16).half()]\nwith FusionDefinition() as fd:\n"
        "    x = fd.from_pytorch(inputs[0])\n    fd.add_output(fd.ops.sum(x, 0) @ x)"
    )
    status, out, _ = command("banks", tmp_path / "fusion.py")
    assert status == 3 and "NOT ANALYSED: T1" in out


@pytest.mark.parametrize("name", ["run", "check"])
def test_a_file_runs_once(command, tmp_path, name):
    (tmp_path / "fusion.py").write_text(Path(EXAMPLE).read_text() + "print('the file ran')")
    status, out, _ = command(name, tmp_path / "fusion.py")
    assert status == 0 and out.count("the file ran") == 1


def test_a_file_that_fails_is_no_wrong_result(command, tmp_path):
    (tmp_path / "fusion.py").write_text("\n1 / 0")
    status, _, err = command("run", tmp_path / "fusion.py")
    assert status == 2 and 'fusion.py", line 2' in err and "ZeroDivisionError" in err


def test_any_other_error_is_no_wrong_result(command, monkeypatch):
    monkeypatch.setattr(Workload, "inputs", Mock(side_effect=torch.OutOfMemoryError("no room")))
    status, _, err = command("run", *SMALL_PROBLEM)
    assert status == 2 and "OutOfMemoryError: no room" in err


def test_access(command, tmp_path):
    assert command("access", "ld.b32", "--addresses", ",".join(["0"] + ["-"] * 31))[0] == 0
    flags = "--layout", "(32,32):(32,1)", "--json", "--plot", tmp_path / "column.PNG"
    status, out, _ = command("access", "st.shared.f32", *flags)
    report = json.loads(out)
    assert status == 1 and report["max_ways"] == 32 and [fix["wavefronts"] for fix in report["fixes"]] == [1, 1]
    assert (tmp_path / "column.PNG").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("source", "outputs"), [([EXAMPLE], 1), (["--mnk", "99999,99999,99999", "--cta-tile", "64,32,64", "--protocol"], 0)]
)
def test_check(command, source, outputs):
    status, out, _ = command("check", *source, "--json")
    report = json.loads(out)
    assert (status, report["ok"], report["fault"], len(report["outputs"])) == (0, True, None, outputs)


@pytest.mark.parametrize("flags", [[], ["--protocol"]])
def test_check_finds_a_race_that_the_given_size_would_hide(command, monkeypatch, flags):
    """With one step of K, no stage is used twice."""
    monkeypatch.setattr(kernel, "_built", kernel._built.__wrapped__)
    monkeypatch.setattr(kernel, "_live", {})
    monkeypatch.setattr(wgmma, "wait", lambda pending, wait=wgmma.wait: wait(2 * pending))
    status, out, _ = command("check", *SMALL_PROBLEM, "--cta-tile", "64,32,64", *flags, "--json")
    assert status == 1 and json.loads(out)["fault"]["kind"] == "race"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["run"], "give a file"),
        (["run", "--mnk", "64,64"], "three sizes"),
        (["run", "--mnk", "64,-1,64"], "whole numbers"),
        (["run", "--mnk", "0,8,8"], "from 1 to"),
        (["run", "--mnk", "99999,99999,99999", "--simulate"], "too much for the simulator"),
        (["run", *SMALL_PROBLEM, "--epilogue", "softmax"], "'softmax' is not one of matmul"),
        (["run", *SMALL_PROBLEM, "--epilogue", "blockwise"], "takes the dtype e4m3 or e5m2, not 'bf16'"),
        (["run", *SMALL_PROBLEM, "--dtype", "e4m3", "--epilogue", "bias"], "its epilogue is one of blockwise"),
        (["run", *SMALL_PROBLEM, "--layout", "XY"], "TN, TT, NT, NN"),
        (["run", EXAMPLE, *SMALL_PROBLEM], "give one of them"),
        (["run", "missing.py"], "missing.py does not exist"),
        (["run", Path(__file__).parent], "not a Python file"),
        (["run", *SMALL_PROBLEM, "--dtype", "float32"], "give the dtype 'tf32'"),
        (["bench", *SMALL_PROBLEM, "--only", "plain"], "--only chooses among the rows of a CSV file"),
        (["tune", EXAMPLE, "--only", "plain"], "--only chooses among the rows of a CSV file"),
        (["run", __file__], "must define `fd`"),
        (["run", EXAMPLE, EXAMPLE], "one argument too many"),
        (["run", EXAMPLE, "--pingpong", "true"], "a switch takes no value"),
        (["banks", *SMALL_PROBLEM, "--stages", "99"], "ScheduleError: stages must be"),
        (["check", "--mnk", "99999,99999,99999"], "--protocol"),
        (
            ["access", "ld.b64", "--index", "lane", "--element-bytes", "4"],
            "lane 1's address, byte 4, is not a multiple",
        ),
        (["run", *SMALL_PROBLEM, "--pingpong", "true"], "a switch takes no value"),
        (["bench", "missing.csv"], "missing.csv does not exist"),
    ],
)
def test_a_mistake_gets_one_line(command, args, message):
    status, out, err = command(*args)
    assert (status, out) == (2, "") and message in err and len(err.strip().splitlines()) == 1


def test_bench_says_when_there_is_no_gpu(command, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, _, err = command("bench", *SMALL_PROBLEM)
    assert status == 2 and "needs a GPU of sm_80, " in err and "none was found" in err


CLEAN = "group,name,op,dtype,layout,m,n,k\nplain,one,bias_gelu,bfloat16,TN,64,128,256\n"


@pytest.mark.gpu
@pytest.mark.hopper
def test_bench(command, tmp_path):
    (tmp_path / "rows.csv").write_text(
        CLEAN + "fp8,two,blockwise,float8_e4m3fn,TN,1,2112,7168\nfp4,three,matmul,e2m1,TN,1,64,64\n"
    )
    for source, timed, skipped in ((tmp_path / "rows.csv", 2, ["fp4/three"]), (EXAMPLE, 1, [])):
        status, out, _ = command("bench", source, "--json")
        report = json.loads(out)
        assert status == 0 and len(report["rows"]) == timed and list(report["skipped"]) == skipped


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "\n,,,\n" + CLEAN.replace("\n", "\n\n"),
        CLEAN.upper().replace("ONE", "one"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", "\t"),
        "sep=;\n" + CLEAN.replace(",", ";").replace("256", "256,0"),
        "Our shapes, as of May\n\n" + CLEAN.replace(",op,", ",Epilogue,").replace("128", "1.28E+02"),
        'K,N,M,layout,dtype,op,name,group,note\n256,128,64,tn,bfloat16,bias_gelu,"one",plain,"a, b"',
    ],
)
def test_a_csv_as_users_save_it(tmp_path, text):
    (tmp_path / "rows.csv").write_bytes(text.encode())
    assert read_workloads(tmp_path / "rows.csv") == [
        Workload("one", "bias_gelu", "bfloat16", "TN", 64, 128, 256, "plain")
    ]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CLEAN.replace(",", "|").encode(), "line 1: .* separated by commas, semicolons or tabs"),
        (CLEAN.replace("256", "9" * 5000).encode(), r"line 2: k must be a whole number .*'9{28}\.\.\.9{28}'$"),
        (CLEAN.replace("256", "4.000").encode(), "line 2: k must be a whole number"),
        (CLEAN.replace("dtype", "precision").encode(), "'bfloat16' under 'precision' looks like the dtype"),
        (b"m,n,k,layout,ops\n8,8,8,TN,softmax", "'softmax' under 'ops' looks like the op"),
        (b"m,n,k,transa,transb\n8,8,8,N,N", "'transa' is unknown and might give the layout"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (CLEAN.replace("256", "2.5e2").encode(), "line 2: k must be a whole number"),
        (CLEAN.replace("256", "1,024").encode(), "line 2: there are 9 cells"),
        (CLEAN.replace(",256", "").encode(), "line 2: there is no value for k"),
        (b"", "needs a header"),
    ],
)
def test_a_bad_csv_names_the_cause(tmp_path, data, message):
    (tmp_path / "rows.csv").write_bytes(data)
    with pytest.raises(InputError, match=message):
        read_workloads(tmp_path / "rows.csv")


def test_a_csv_needs_only_the_sizes(tmp_path):
    (tmp_path / "rows.csv").write_text("M,N,K,layout,microseconds\n920,2120,152120,NN,1.5\n")
    (tmp_path / "fp8.csv").write_text("m;n;k;dtype\n8;16;32;e4m3\n")
    assert read_workloads(tmp_path / "rows.csv") + read_workloads(tmp_path / "fp8.csv") == [
        Workload("920x2120x152120-NN", "matmul", "bf16", "NN", 920, 2120, 152120),
        Workload("8x16x32-TN", "blockwise", "e4m3", "TN", 8, 16, 32),
    ]


def test_a_mistyped_name_gets_the_nearest_of_many(command, tmp_path):
    (tmp_path / "rows.csv").write_text("name,m,n,k\n" + "".join(f"layer{i},8,8,8\n" for i in range(2000)))
    status, _, err = command("bench", tmp_path / "rows.csv", "--only", "lyer1234")
    assert status == 2 and "2,000 groups and names, such as layer1234" in err and len(err) < 200


@pytest.mark.parametrize("long", ["x" * 50_000, "x " * 25_000, "x\n" * 25_000], ids=["word", "words", "lines"])
@pytest.mark.parametrize("flag", ["--mnk", "--arch", "--epilogue", "--stmatrix"])
def test_a_message_that_quotes_input_is_bounded(command, flag, long):
    status, _, err = command("explain", *SMALL_PROBLEM, flag, long)
    assert status == 2 and "..." in err and len(err) < 2100


def test_a_path_may_begin_with_a_tilde(command, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "fusion.py").write_text(Path(EXAMPLE).read_text())
    assert command("explain", "~/fusion.py")[0] == 0
    assert command("access", "ld.b32", "--index", "lane", "--plot=~/banks.svg")[0] == 0
    assert (tmp_path / "banks.svg").exists()
    assert "does not exist" in command("explain", "~nobody-by-that-name/fusion.py")[2]


def test_each_exemption_from_conflicts_names_its_subject(command):
    _, out, _ = command("banks", *SMALL_PROBLEM, "--dtype", "e4m3", "--arch", "sm_100a")
    assert "\ntcgen05.alloc writes only one word: line" in out


def test_explain_gives_the_clocks_that_the_model_charges_for_a_prologue():
    work = Workload("", "gelu_a", "bf16", "TN", 512, 512, 512)
    program = work.definition().compile(work.inputs("meta"), params=MatmulParams(fuse_prologue=True))
    chosen = program.kernels[0]._schedule
    charged = RATES.prologue * chosen.best.estimate.counts.prologue_clocks
    assert RATES.prologue != 1 and f"adds about {charged:.0f} clocks" in " ".join(program.explain(verbose=True).split())


def test_a_file_may_import_its_neighbour_and_give_a_bool(command, tmp_path):
    (tmp_path / "neighbour.py").write_text("import torch\ninputs = [torch.randn(16, 16).half()]")
    (tmp_path / "fusion.py").write_text(
        "from matweld import *\nfrom neighbour import inputs\nwith FusionDefinition() as fd:\n"
        "    x = fd.from_pytorch(inputs[0])\n    fd.add_output(fd.ops.cast(x @ x, DataType.Bool))"
    )
    status, out, _ = command("run", tmp_path / "fusion.py")
    assert status == 0 and "matches PyTorch" in out
