"""Tuning files of version 1 keep serving. The data was written by matweld 0.1.0, and must never be written again."""

import re

import pytest
import torch
from helpers import DATA, measured, workload

from matweld import MatmulParams, tuning
from matweld.cli.workloads import Workload
from matweld.program import Compiler
from matweld.request import Request
from matweld.tuning.key import problem_key


class Found(Exception):
    pass


def test_every_kind_of_problem_keeps_its_key():
    def stop(_, gemm):
        raise Found(problem_key(gemm))

    for entry in measured("problem_keys_v1"):
        work = Workload("", **entry["workload"])
        request = Request(params=MatmulParams(**entry["forced"]), tf32=True, tuner=stop)
        with pytest.raises(Found) as found:
            Compiler(lambda _, work=work: work.definition()._graph, request).program(work.inputs("meta"))
        assert str(found.value) == entry["problem"]


@pytest.mark.parametrize("entry", measured("tuning_v1"), ids=lambda entry: entry["problem"].split()[0])
def test_a_file_from_an_h200_gives_its_winners(entry, monkeypatch):
    monkeypatch.setenv("MATWELD_TUNING_FILE", str(DATA / "tuning_v1.jsonl"))
    monkeypatch.setattr(tuning, "card_for", lambda device, gemm: "a card")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda card: "NVIDIA H200")
    *sizes, layout = re.match(r"(\d+)x(\d+)x(\d+) BFloat16 (..)", entry["problem"]).groups()
    work = workload(*map(int, sizes), layout=layout)
    request = Request(tuner=tuning.stored)
    (kernel,) = Compiler(lambda _: work.definition()._graph, request).program(work.inputs("meta")).kernels
    assert kernel.params == MatmulParams(**entry["params"], stream_k=False, dynamic_tiles=False, pipelined_inputs=False)
