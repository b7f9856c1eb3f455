"""Runs benchmarks of compiled functions: all compile at once in processes of their own, and then measure in turn."""

import contextlib
import faulthandler
import itertools
import json
import math
import multiprocessing
import statistics
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

BACKENDS = "matweld", "inductor"
COMPILE_SECONDS, MEASURE_SECONDS = 400, 60  # a process that takes longer is taken to hang
Row = dict[str, Any]
Job = Callable[[], Callable[..., Row]]  # compiles, and returns the function that measures
Key = tuple[str, ...]


class Workers:
    """A process for each job. `rows` has the first answer of each, with an "error" if it failed. Start before CUDA."""

    def __init__(self, jobs: Mapping[Key, Job], compile_seconds: float) -> None:
        context, deadline = multiprocessing.get_context("fork"), time.monotonic() + compile_seconds
        self._started = {}
        for key, job in jobs.items():
            pipe, childs_pipe = context.Pipe()
            process = context.Process(target=_work, args=(job, childs_pipe, compile_seconds))
            self._started[key] = process, pipe
            process.start()
            childs_pipe.close()
        self.rows = {key: _answer(*own, deadline + 2 - time.monotonic()) for key, own in self._started.items()}

    def measure(self, key: Key, *arguments: Any) -> Row:
        """Gives the job's row so far, with what its function returns for these arguments."""
        if "error" not in self.rows[key]:
            self._started[key][1].send(arguments)
            self.rows[key] |= _answer(*self._started[key], MEASURE_SECONDS)
        return self.rows[key]

    def close(self) -> None:
        for process, _ in self._started.values():
            process.kill()


def take_turns(jobs: Mapping[Key, Job], compile_seconds: float = COMPILE_SECONDS) -> Iterator[Row]:
    """Yields a row for each name and pass."""
    with contextlib.closing(Workers(jobs, compile_seconds)) as workers:
        for name, kind in jobs:
            row = {"name": name, "pass": kind} | workers.measure((name, kind))
            if "error" in row:
                print(f"{name} {kind} FAILED: {row['error']}", flush=True)
            yield row


def save(row: Row, path: Path) -> None:
    """The row takes the place of the file's row of that name and pass, so a benchmark can run in parts."""
    rows = {(x["name"], x["pass"]): x for x in (*(json.loads(path.read_text()) if path.exists() else ()), row)}
    path.write_text("[\n" + ",\n".join(map(json.dumps, rows.values())) + "\n]\n")


def _work(job: Job, pipe: Connection, compile_seconds: float) -> None:
    faulthandler.enable()
    faulthandler.dump_traceback_later(compile_seconds)  # says where a job that is dropped has got to
    try:
        began, measure = time.monotonic(), job()
        torch.cuda.synchronize()
        faulthandler.cancel_dump_traceback_later()
        row = {"card": torch.cuda.get_device_name(), "compile_seconds": time.monotonic() - began}
        while True:
            torch.cuda.empty_cache()
            pipe.send(row)
            row = measure(*pipe.recv())
    except Exception:
        pipe.send({"error": traceback.format_exc()})


def _answer(process: Any, pipe: Connection, seconds: float) -> Row:
    try:
        if pipe.poll(max(seconds, 0)):
            return pipe.recv()
    except EOFError:
        return {"error": "its process died"}
    process.kill()
    return {"error": "it ran out of time"}


def race(calls: Sequence[Callable[[], object]], rounds: int, count: int) -> list[float]:
    """Median milliseconds of turns of `count` calls. One more call before each turn fills the queue."""
    times: list[list[float]] = [[] for _ in calls]
    for first, step in itertools.product(range(rounds), range(len(calls))):
        turn, (began, ended) = (first + step) % len(calls), (torch.cuda.Event(enable_timing=True) for _ in range(2))
        calls[turn]()
        began.record()
        for _ in range(count):
            calls[turn]()
        ended.record()
        ended.synchronize()
        times[turn].append(began.elapsed_time(ended) / count)
    return list(map(statistics.median, times))


def host_milliseconds(call: Callable[[], object]) -> float:
    """The time that the host takes to queue one call on an idle card. A call is no faster than that."""
    torch.cuda.synchronize()
    began = time.perf_counter()
    call()
    return 1000 * (time.perf_counter() - began)


def peak_mib(call: Callable[[], object]) -> float:
    """The most memory that the call holds, above what was held before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def profile(call: Callable[[], object]) -> str:
    """A line for each kernel of the call. One that starts early counts from the end of the one before it."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        call()
        torch.cuda.synchronize()
    times, ended = defaultdict[str, list[float]](list), -math.inf
    launches = (x for x in profiler.events() if x.device_type == torch.autograd.DeviceType.CUDA)
    for launch in sorted(launches, key=lambda x: x.time_range.end):
        times[launch.name].append(launch.time_range.end - max(launch.time_range.start, ended))
        ended = launch.time_range.end
    kernels = sorted(((sum(own), len(own), name) for name, own in times.items()), reverse=True)
    lines = [f"{total:9.1f} us {count:4} x {name[:100]}" for total, count, name in kernels]
    return "\n".join([*lines, f"{sum(map(sum, times.values())):9.1f} us in all"])
