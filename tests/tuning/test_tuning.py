"""The autotuner. With no GPU its candidates run in the simulator, and a stand-in gives their times."""

import contextlib
import json
import os
import resource
import sys
import threading
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from compiled import fresh_backend
from helpers import assert_as_good, assert_right, differentiate, normal, widened, workload

import matweld
from matweld import InputError, MatmulParams
from matweld.cli import accuracy
from matweld.cli.app import main
from matweld.codegen.toolchain import cache
from matweld.program import Compiler
from matweld.request import Request
from matweld.runtime.steps import GemmStep
from matweld.tuning import store, timer, trial
from matweld.tuning.key import problem_key

WORK = workload(40, 48, 32, "bias")
NAME = "64x48x32 BFloat16 TN; maths add; reads BFloat16 row; writes BFloat16"
# As version 1 writes it. Every later release must read this.
LINE = (
    f'{{"version": 1, "card": "Mock", "problem": "{NAME}", "microseconds": 1.5, "untuned_microseconds": 2.0, "params":'
    ' {"mma_macro": "Hopper_64_24_16", "cta_tile": [64, 24, 16], "warp_tile": [64, 24, 16], "stages": 3,'
    ' "operand_swizzle": [32, 32], "warp_specialized": true, "pingpong": false, "persistent": true, "cluster": [1, 1],'
    ' "tile_group": 1, "dependent_launch": true, "smem_epilogue": false, "stmatrix": false, "epilogue_swizzle": 0,'
    ' "smem_inputs": false, "evict_outputs": false, "evict_weights": true, "split_k": 1, "swap_ab": false,'
    ' "fuse_prologue": false}}'
)


def save(file, content):
    file.parent.mkdir()
    file.write_bytes(content.encode() if isinstance(content, str) else content)


def tuned_program(work=WORK, **options):
    return work.definition().compile(work.inputs("cpu"), autotune=True, **options)


def gemm_of(work, arch=None, **params):
    gemms, graph = [], work.definition()._graph
    request = Request(arch, MatmulParams(**params), tuner=lambda _, gemm: gemms.append(gemm))
    program = Compiler(lambda _: graph, request).program(work.inputs("meta"))
    return gemms[0], program._gemms[0].kernel.params


def test_the_winner_runs_and_is_kept(races, file):
    a, b, bias = inputs = WORK.inputs("cpu")
    state, program = torch.get_rng_state(), WORK.definition().compile(inputs, autotune=True)
    assert torch.equal(state, torch.get_rng_state())
    assert program.kernels[0].params == races[0][2]
    assert_right(program(*inputs)[0], a.double() @ b.double() + bias, WORK.k)
    assert "line 1: 1.0 microseconds, where the heuristic's choice took 2.0" in " ".join(program.explain().split())
    assert json.loads(file.read_text())["problem"] == NAME
    assert tuned_program(workload(57, 48, 32, "bias")).kernels[0].params == races[0][2]
    assert len(races) == 2  # the first race and the final
    assert WORK.definition().compile(inputs).kernels[0].params == races[0][0]


def test_each_card_has_its_own_winner_and_no_line_is_lost(races, file):
    save(file, other := LINE.replace("Mock", "Another"))  # with no end of line
    assert tuned_program().kernels[0].params == races[0][2]
    assert file.read_text().splitlines()[0] == other
    assert len(store.read()) == 2


@pytest.mark.parametrize(
    "content",
    [
        LINE,
        f"\ufeff{LINE}\r\n",
        f"\n \n{LINE}\r\r\n",
        LINE.replace('"stages": 3', '"stages": 2') + f"\n{LINE}",
        LINE.replace("BFloat16", "bfloat16"),
    ],
)
def test_a_file_of_version_1_opens(races, file, content):
    save(file, content)
    assert tuned_program().kernels[0].params == MatmulParams(
        **json.loads(LINE)["params"], stream_k=False, dynamic_tiles=False, pipelined_inputs=False
    )
    assert races == []


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (LINE[:-20], "not one whole JSON object"),
        ("<<<<<<< HEAD", "merge conflict"),
        ("[" * 100_000, "recursion"),
        (LINE.encode("utf-16"), "not text in UTF-8"),
        ("[1]", '"version"'),
        (LINE.replace('"version": 1', '"version": 2'), "its version is 2.*upgrade matweld"),
        (LINE.replace('"card"', '"Card"'), 'needs text as its "card"'),
        (LINE.replace('"stages"', '"stage"'), "'stage' is no param"),
        (LINE.replace('"stages": 3', '"stages": "3"'), "stages must be an integer"),
    ],
    ids=range(9),
)
def test_a_damaged_file_is_named_and_left_alone(races, file, line, cause):
    save(file, content := f"{LINE}\n".encode() + (line if isinstance(line, bytes) else line.encode()))
    with pytest.raises(InputError, match=f"winners.jsonl, line 2: .*{cause}"):
        tuned_program(workload(8, 8, 16))
    assert file.read_bytes() == content
    assert races == []


@pytest.mark.parametrize("card", ["NVIDIA\u00a0H200", " nvidia  H200\t"])
def test_any_space_serves_in_a_cards_name(file, card):
    save(file, json.dumps(json.loads(LINE) | {"card": card}, ensure_ascii=False))
    assert list(store.read()) == [store.key("NVIDIA H200", NAME)]


def test_a_stored_schedule_that_breaks_a_rule_gives_way_to_the_heuristic(races, file):
    save(file, LINE.replace('"stages": 3', '"stages": 1'))
    with pytest.warns(UserWarning, match="line 1 is not used, because stages must be from 2"):
        assert tuned_program().kernels[0].params == gemm_of(WORK)[1]


def test_a_winner_that_cannot_be_saved_is_used_and_shown(races, file):
    file.parent.symlink_to(file.parent.with_name("missing"))
    with pytest.warns(UserWarning, match=r'(?s)cannot be written.*"version": 1'):
        assert tuned_program().kernels[0].params == races[0][2]
    assert tuned_program(workload(41, 48, 32, "bias")).kernels[0].params == races[0][2]
    assert len(races) == 2


def test_a_full_disk_leaves_no_half_line(file):
    save(file, f"{LINE}\n")
    (winner,), limits = store.read().values(), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.warns(UserWarning, match="no room for the whole line"), contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(LINE) + 50, limits[1]))
        store.append("Another", NAME, winner)
    assert file.read_text() == f"{LINE}\n"


def test_forced_params_outweigh_a_stored_line(races, file):
    save(file, LINE.replace(NAME, f"{NAME}; forced stages=2"))
    assert tuned_program(params=MatmulParams(stages=2)).kernels[0].params.stages == 2
    assert races == []


def test_a_trial_with_no_room_leaves_the_choice_to_the_heuristic(races, file, monkeypatch):
    monkeypatch.setattr(trial, "timed", Mock(side_effect=torch.OutOfMemoryError))
    with pytest.warns(UserWarning, match="no room for a trial"):
        assert tuned_program().kernels[0].params == gemm_of(WORK)[1]
    assert not file.exists()


def test_a_view_of_a_large_tensor_is_not_rotated_through_all_memory():
    hidden = torch.empty(64, 8192, 1024, device="meta")
    assert timer.count_of_sets([hidden[:, -1].clone()], timer.ROTATED_BYTES) == timer.MAX_SETS
    assert timer.count_of_sets([hidden[:, -1]], timer.ROTATED_BYTES) == 3


def test_candidates_compile_at_the_same_time(monkeypatch):
    both, compiled = threading.Barrier(2, timeout=60), cache.compiled
    monkeypatch.setattr(cache, "compiled", lambda *args: (both.wait(), compiled(*args))[1])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(trial, "CANDIDATES", 2)
    gemm, _ = gemm_of(workload(24, 8, 16, "relu_squared", dtype="fp16"), tile_group=13)
    assert len(trial.compiled(gemm, torch.device("cpu"), lambda: None)) == 2


def test_a_trials_inputs_keep_a_root_finite():
    gemms, inputs = [], [normal("meta", 16, 16), normal("meta", 16, 16)]
    with matweld.FusionDefinition() as fd:
        a, b = map(fd.from_pytorch, inputs)
        fd.add_output(fd.ops.cast(fd.ops.sqrt(a), a.dtype) @ b)
    Compiler(lambda _: fd._graph, Request(tuner=lambda _, gemm: gemms.append(gemm))).program(inputs)
    schedule = trial.Contender(gemms[0], MatmulParams(), torch.device("cpu"))
    assert schedule.results(trial.telling_inputs(gemms[0], schedule))[0].isfinite().all()


def test_one_unwritten_element_of_a_million_is_not_forgiven():
    expected = torch.ones(1000, 1000, dtype=torch.bfloat16)
    result = expected.clone()
    result[-1, -1] = 3
    assert trial._agrees(result, expected)
    result.view(torch.int16)[-1, -1] = -1
    assert not trial._agrees(result, expected)


@pytest.mark.parametrize("fault", ["wrong", "unwritten"])
def test_a_candidate_with_another_result_cannot_win(races, monkeypatch, fault):
    prepare, faulty = GemmStep.prepare, trial.candidates(gemm_of(WORK)[0], 4)[2]

    def breaking(step, device):
        prepare(step, device)
        launch = step.launch

        def broken(tensors, scalars):
            before = tensors[-1][-1, -1].clone()
            launch(tensors, scalars)
            tensors[-1][-1, -1] = before if fault == "unwritten" else tensors[-1][-1, -1] + 2

        step.launch = broken if step.kernel.params == faulty else launch

    monkeypatch.setattr(GemmStep, "prepare", breaking)
    with pytest.warns(UserWarning, match="differs from"):
        tuned_program()
    assert faulty not in races[0]
    assert len(races[0]) == 3


@pytest.mark.parametrize(
    ("op", "dtype", "arch"),
    [
        ("dgelu_tanh_dbias", "bf16", None),
        ("int8_swiglu", "fp16", None),
        ("blockwise_swiglu_quantized", "e4m3", None),
        ("bias_residual", "bf16", "sm_80"),
        ("blockwise", "nvfp4", "sm_120a"),
    ],
)
def test_right_candidates_pass_the_check(op, dtype, arch):
    (gemm, chosen), cpu = gemm_of(workload(19, 40, 32, op, dtype=dtype), arch), torch.device("cpu")
    candidates = trial.candidates(gemm, 24)
    assert candidates[0] == chosen
    assert len(set(candidates)) >= 12
    schedules = [trial.Contender(gemm, params, cpu) for params in candidates[::8]]
    assert trial.checked(schedules, trial.telling_inputs(gemm, schedules[0]), lambda: None) == schedules


def test_forced_params_bind_every_candidate():
    gemm, _ = gemm_of(workload(2048, 2048, 512), stages=3, cluster=(1, 1))
    assert {(x.stages, x.cluster) for x in trial.candidates(gemm, 24)} == {(3, (1, 1))}
    assert problem_key(gemm).endswith("; forced cluster=(1, 1), stages=3")


@pytest.mark.parametrize(
    ("work", "name"),
    [
        (workload(1, 9, 8, layout="TT"), "16x9x8 BFloat16 TT; writes BFloat16 unaligned"),
        (workload(130, 8, 8, "swiglu", dtype="fp16"), "192x8x8 Half TN dual; maths mul, silu; writes Half"),
        (workload(513, 8, 8, "gelu_a"), "640x8x8 BFloat16 TN; before a gelu of BFloat16; writes BFloat16"),
        (
            workload(8, 8, 16, "int8_weights"),
            "16x8x16 BFloat16 TN; before b mul of BFloat16 broadcast, Char; writes BFloat16",
        ),
        (workload(64, 128, 256, "blockwise", dtype="e4m3"), "64x128x256 Float8_e4m3fn TN scaled; writes BFloat16"),
        (
            workload(64, 8, 8, "residual_squares"),
            "64x8x8 BFloat16 TN; maths add, mul; reads BFloat16; writes BFloat16; reduces N",
        ),
    ],
)
def test_the_names_of_version_1_stay(work, name):
    assert problem_key(gemm_of(work)[0]) == name


def test_with_no_card_the_heuristic_chooses(file):
    assert tuned_program().kernels[0].params == gemm_of(WORK)[1]
    assert not file.exists()


def test_bad_arguments(file):
    with pytest.raises(InputError, match="exclude each other"):
        tuned_program(batch_invariant=True)
    with pytest.raises(InputError, match="MATWELD_TUNING_FILE"):
        matweld.fuse(torch.mm, autotune="winners.jsonl")


def layer(x, w):
    return F.linear(x, w).tanh()


def check_both_passes(function, device):
    inputs = [normal(device, *shape, scale=0.3).requires_grad_() for shape in ((24, 16), (32, 16))]
    assert_as_good(differentiate(function, inputs), differentiate(layer, widened(inputs)), differentiate(layer, inputs))


@pytest.mark.parametrize("way", ["fuse", "backend"])
def test_both_passes_are_tuned(request, device, file, way):
    if device == "cpu":
        request.getfixturevalue("races")
    options = {"simulate": True, "autotune": True}
    with fresh_backend(generates=device == "cuda"):
        wrap = matweld.fuse(autotune=True) if way == "fuse" else torch.compile(backend="matweld", options=options)
        check_both_passes(wrap(layer), device)
    assert len(store.read()) == len(file.read_text().splitlines()) == 3


@pytest.mark.gpu
def test_the_command_tunes_a_users_table(file, tmp_path, monkeypatch, capsys):
    table = tmp_path / "mine.csv"
    table.write_text("name,op,dtype,layout,m,n,k\nup,bias_gelu,bf16,TN,300,1000,520\nodd,softmax,bf16,TN,8,8,8\n")
    monkeypatch.setattr(sys, "argv", ["matweld", "tune", str(table), "--json"])
    with pytest.raises(SystemExit, match=r"^0$"):
        main()
    report = json.loads(capsys.readouterr().out)
    assert [row["name"] for row in report["rows"]] == ["up"]
    assert list(report["skipped"]) == ["odd"]
    work = workload(300, 1000, 520, "bias_gelu")
    fd, inputs = work.definition(), work.inputs("cuda")
    assert all(check.ok for check in accuracy.compare(fd, inputs, fd.execute(inputs, autotune=True)))
    assert len(file.read_text().splitlines()) == 1


@pytest.mark.gpu
def test_a_trial_is_refused_during_a_capture(file):
    fd, inputs = WORK.definition(), WORK.inputs("cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        inputs[0].mul_(2)
        with pytest.raises(InputError, match="call it once before"):
            fd.execute(inputs, autotune=True)
