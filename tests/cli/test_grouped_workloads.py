"""Workloads with `--groups`, through the commands."""

import json

import pytest
import torch

from matweld.cli.scripts.recorded import Recorded
from matweld.cli.workload_csv import read_workloads
from matweld.cli.workloads import Workload
from matweld.request import Request

GROUPED = "--mnk", "72,48,64", "--groups", "3"


@pytest.mark.parametrize(
    ("flags", "cut"),
    [
        (("--epilogue", "expert_bias"), "M"),
        (("--epilogue", "gather_swiglu", "--routing", "equal"), "M"),
        (("--epilogue", "weight_gradient"), "K"),
        (("--epilogue", "gather_weight_gradient"), "K"),
        (("--dtype", "e4m3"), "M"),
    ],
    ids=lambda x: x[1] if isinstance(x, tuple) else "",
)
def test_the_commands_take_a_grouped_workload(command, flags, cut):
    (gemm,) = (x for x in json.loads(command("explain", *GROUPED, *flags, "--json")[1])["steps"] if x["kind"] == "gemm")
    assert (gemm["groups"], gemm["cut"]) == (3, cut)
    status, out, _ = command("run", *GROUPED, *flags, "--simulate", "--json")
    assert (status, json.loads(out)["unfused"]) == (0, [])
    assert command("banks", *GROUPED, *flags)[0] == 0


def test_print_and_check_take_one(command):
    assert "grouped_mm(" in command("print", *GROUPED, "--form", "maths")[1]
    assert "__global__" in command("print", *GROUPED)[1]
    assert command("check", *GROUPED)[0] == 0


@pytest.mark.usefixtures("bench_on_the_cpu")
def test_bench_takes_rows_with_groups(command, tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("op,m,n,k,groups,routing\nbias,72,48,64,3,\nweight_gradient,72,48,64,4,Equal\n")
    rows, k_cut = read_workloads(path)
    assert (rows.groups, rows.layout, k_cut.layout) == (3, "TN", "NT")
    assert k_cut.inputs("cpu")[-1].tolist() == [16, 32, 48, 64]
    assert len(set(rows.inputs("cpu")[-1].diff(prepend=torch.zeros(1, dtype=torch.int32)).tolist())) > 1
    status, out, _ = command("bench", path, "--json")
    timed = [(row["peer"], row["tflops"]) for row in json.loads(out)["rows"]]
    assert status == 0 and timed == [("cuBLAS on equal groups", pytest.approx(72 * 48 * 64 / 1e6))] * 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--groups", "0"), "number of groups must be from 1"),
        (("--groups", "2", "--batch", "2"), "takes no batch"),
        (("--groups", "2", "--routing", "random"), "must be uneven or equal"),
        (("--groups", "2", "--epilogue", "int8_weights"), "takes no groups"),
        (("--routing", "equal"), "needs a number of groups"),
        (("--epilogue", "weight_gradient"), "needs a number of groups"),
    ],
)
def test_a_mistake_names_its_cause(command, flags, message):
    status, _, err = command("explain", "--mnk", "8,8,8", *flags)
    assert status == 2 and message in " ".join(err.split())


def test_a_script_without_data_gets_equal_groups():
    work = Workload("script", "matmul", "bf16", "TN", 30, 8, 8, groups=3)
    _, inputs = Recorded("script", work.definition()._graph, work.inputs("meta"), Request()).load("cpu")
    assert inputs[-1].tolist() == [10, 20, 30]
