"""The autotuner: a GEMM's schedule from the tuning file, or else from a trial on the card, which the file keeps."""

import threading

import torch

from matweld.fusion.caller import warn
from matweld.fusion.errors import InputError
from matweld.lowering.joined import JoinedGemm
from matweld.lowering.tuned import APART, Tunable
from matweld.runtime.device import arch_of, is_available
from matweld.runtime.steps import Tuned
from matweld.tuning import store
from matweld.tuning.launches import launch_key

_one_at_a_time = threading.Lock()


def card_for(device: torch.device, gemm: Tunable) -> torch.device | None:
    """Where the GEMM's kernel can be timed. Meta tensors stand for those of the current GPU."""
    if device.type == "meta" and is_available():
        device = torch.device("cuda", torch.cuda.current_device())
    return device if device.type == "cuda" and arch_of(device.index) == gemm.options.target.arch else None


def stored(device: torch.device, gemm: Tunable) -> Tuned | None:
    """The tuning file's winner for the GEMM, if it has one. Nothing is timed.

    GEMMs whose shared launch has no line run apart if any of them has a line of its own.
    """
    if gemm.options.batch_invariant:
        raise InputError("autotune and batch_invariant exclude each other, since a winner may sum in another order")
    entries, card = store.read(), card_for(device, gemm)
    if not card:
        return None

    def winner(own: Tunable) -> Tuned | None:
        return entries.get(store.key(torch.cuda.get_device_name(card), launch_key(own)))

    return winner(gemm) or (APART if isinstance(gemm, JoinedGemm) and any(map(winner, gemm.parts)) else None)


def tuned(device: torch.device, gemm: Tunable) -> Tuned | None:
    with _one_at_a_time:
        if (found := stored(device, gemm)) or not (card := card_for(device, gemm)):
            return found
        if isinstance(gemm, JoinedGemm) and not gemm.choice():
            return APART
        from matweld.tuning import trial  # it imports rich, which `import matweld` should not

        try:
            store.append(torch.cuda.get_device_name(card), launch_key(gemm), trial.fastest(gemm, card))
        except torch.OutOfMemoryError:
            warn(f"the GPU has no room for a trial of {launch_key(gemm)}, so the heuristic chooses")
        return stored(device, gemm)
