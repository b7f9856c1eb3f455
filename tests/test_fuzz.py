"""The command that runs drawn fusions finds what it is there to find."""

import argparse

import fuzz
import pytest
import torch

from matweld.runtime.kernel import Kernel

OPTIONS = argparse.Namespace(only=["heads"], device="cpu", small=True, no_guards=False)


def beside(x):
    """The byte after a tensor's storage."""
    return torch._C._construct_storage_from_data_pointer(x.data_ptr() + x.untyped_storage().nbytes(), x.device, 1)


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        (lambda tensors: None, None),
        (lambda tensors: tensors[-1].mul_(1.05), "Accuracy(error=0.0"),
        (lambda tensors: beside(tensors[-1]).fill_(0), "a byte next to a tensor"),
        (lambda tensors: tensors[0].view(torch.int16)[0, 0, :1].bitwise_xor_(1), "input 0 was written"),
    ],
)
def test_a_planted_fault_is_reported(monkeypatch, fault, report):
    simulate = Kernel._simulate
    monkeypatch.setattr(Kernel, "_simulate", lambda *args: (simulate(*args), fault(args[1])))
    *_, words, failure = fuzz.attempt(OPTIONS, 3)
    assert words and (report in failure if report else failure is None), failure
