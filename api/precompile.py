"""Compiles a fusion for a range of M ahead of its calls.

Every M is lowered as its call would lower it, since any of them may meet a guard, a layout or a bucket of its own.
NVRTC compiles the new kernels meanwhile, in other threads.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from matweld.fusion.errors import InputError, MatweldError
from matweld.program import Program
from matweld.runtime.kernel import Kernel
from matweld.runtime.tensors import is_plain, unallocated_like
from matweld.scheduler.search.schedule import recorded_searches

Key = int | str  # an argument's position or keyword
Arguments = dict[Key, Any]
MAxes = Mapping[Any, int | Sequence[int]]

_GIVE_AXES = "pass axes, such as axes={0: 1} for axis 1 of input 0"


def precompile(
    lowered: Callable[[Arguments], Sequence[Program]],
    examples: Arguments,
    sizes: Iterable[int],
    axes: MAxes | None,
    workers: int | None,
    kept: set[object],
) -> list[Kernel]:
    """`lowered` gives a call's programs, the forward one first. It must neither read the tensors nor run NVRTC.

    `kept` gains the code and the searches that those calls need, which no cache drops for as long as it lives.
    """
    wanted = _checked_sizes(sizes)
    if workers is not None and (type(workers) is not int or workers < 1):
        raise InputError(f"workers must be a positive integer or None, not {workers!r}")
    m_axes = _inferred_axes(lowered(examples)[0], examples) if axes is None else _checked_axes(axes, examples)
    kernels: dict[object, Kernel] = {}
    jobs: list[Future[bytes]] = []
    pool = ThreadPoolExecutor(workers or len(os.sched_getaffinity(0)), "matweld-nvrtc")
    try:
        for m in wanted:
            try:
                with recorded_searches(kept):
                    programs = lowered(_with_m(examples, m_axes, m))
            except MatweldError as error:
                error.add_note(f"precompile had reached M = {m}, with axes={m_axes}")
                raise
            for kernel in (x for program in programs for x in (*program.copy_kernels, *program.kernels)):
                if kernels.setdefault(kernel._code, kernel) is kernel:
                    kept.add(kernel._code)
                    jobs.append(pool.submit(getattr, kernel, "cubin"))
        for job in jobs:
            job.result()
    finally:
        pool.shutdown(cancel_futures=True)
    return list(kernels.values())


def _checked_sizes(sizes: Iterable[int]) -> list[int]:
    if not isinstance(sizes, Iterable) or isinstance(sizes, str):
        raise InputError(f"sizes must be a range or a list of values of M, such as range(1, 4097), not {sizes!r}")
    given = list(sizes)
    if wrong := [m for m in given if type(m) is not int or m < 0]:
        raise InputError(f"each of sizes must be a Python integer of at least 0, not {wrong[0]!r}")
    if not given:
        raise InputError(f"sizes is empty: {sizes!r}; pass values of M, such as range(1, 4097)")
    return list(dict.fromkeys(given))


def _checked_axes(axes: MAxes, examples: Arguments) -> dict[Key, list[int]]:
    if not isinstance(axes, Mapping) or not axes:
        raise InputError(f"axes must map an input's position to its axis of size M, as {{0: 1}} does, not {axes!r}")
    checked = {}
    for key, given in axes.items():
        if not isinstance(x := examples.get(key), torch.Tensor):
            tensors = [name for name, value in examples.items() if isinstance(value, torch.Tensor)]
            raise InputError(f"axes names the input {key!r}, but the tensors among the inputs are {tensors}")
        own = list(given) if isinstance(given, Sequence) else [given]
        if not own or any(type(axis) is not int or not -x.ndim <= axis < x.ndim for axis in own):
            raise InputError(f"input {key!r} has shape {list(x.shape)}, and so no axis {given!r}")
        checked[key] = [axis % x.ndim for axis in own]
    return checked


def _inferred_axes(program: Program, examples: Arguments) -> dict[Key, list[int]]:
    """The axes that have the size of the products' M, if that size can mean nothing else. Parameters are left out."""
    gemms = [part for gemm in program._gemms for part in gemm.parts or [gemm]]
    if len(found := {gemm.m for gemm in gemms}) != 1:
        reason = f"the products have M = {sorted(found)}" if found else "no product runs in a kernel"
        raise InputError(f"cannot infer which axes are M, since {reason}; {_GIVE_AXES}")
    (m,) = found
    inputs = {
        key: x for key, x in examples.items() if isinstance(x, torch.Tensor) and not isinstance(x, torch.nn.Parameter)
    }
    axes = {key: [axis for axis, size in enumerate(x.shape) if size == m] for key, x in inputs.items() if m in x.shape}
    if not axes:
        raise InputError(f"cannot infer which axes are M, since it is {m} and no input has such an axis; {_GIVE_AXES}")
    others = {1}
    for gemm in gemms:
        problem = gemm.kernel._schedule.problem
        others |= {gemm.n, gemm.n // problem.signature.weight_count, gemm.batches, *problem.depths}
    if m in others or any(len(own) > 1 for own in axes.values()):
        raise InputError(
            f"cannot infer which axes are M, since it is {m}, which N, K or a batch axis may be too; give an example"
            f" with another M, or {_GIVE_AXES}"
        )
    return axes


def _with_m(examples: Arguments, axes: dict[Key, list[int]], m: int) -> Arguments:
    """A tensor that is passed twice stays one tensor, since a trace guards on that."""
    inputs, made = dict(examples), {}
    for key, own in axes.items():
        x = examples[key]
        if not is_plain(x):
            raise InputError(f"input {key!r} has an axis of size M, so it must be a plain, dense tensor")
        if (identity := (id(x), *own)) not in made:
            shape = [m if axis in own else size for axis, size in enumerate(x.shape)]
            made[identity] = unallocated_like(x, shape, _strides_for(x, shape, key))
        inputs[key] = made[identity]
    return inputs


def _strides_for(x: torch.Tensor, shape: Sequence[int], key: Key) -> list[int]:
    """An axis that directly follows the one inside it still does. Any other keeps its stride, as a slice would."""
    strides = list(x.stride())
    inner_first = sorted(range(x.ndim), key=lambda axis: (x.stride(axis), x.shape[axis] != 1, -axis))
    old_extent = new_extent = 1
    for axis in inner_first:
        if strides[axis] == old_extent:
            strides[axis] = new_extent
        elif not strides[axis] or shape[axis] == 1:
            continue
        elif old_extent < strides[axis] < new_extent:
            raise InputError(
                f"input {key!r} is a slice with strides {list(x.stride())}, which leave no room for the shape {shape};"
                " pass a slice of a buffer that holds the largest M, or a dense tensor"
            )
        old_extent, new_extent = x.stride(axis) * max(x.shape[axis], 1), strides[axis] * max(shape[axis], 1)
    return strides
