import collections
import gc
import itertools
import os
import re
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, settings
from other_cards import card_for, runs_here, with_stand_in

from matweld import ScheduleError, program
from matweld.codegen.target import TARGETS
from matweld.codegen.toolchain import nvrtc
from matweld.runtime.device import is_available

pytest_plugins = ["shared_fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
torch.set_num_threads(1)

_cache = tempfile.TemporaryDirectory(prefix="matweld-tests-")
os.environ["MATWELD_CACHE_DIR"] = _cache.name


def pytest_addoption(parser):
    text = "Run the tests that take a device, and no others, with this target's schedules in the place of Hopper's."
    parser.addoption("--schedules", choices=TARGETS, help=text)


def pytest_configure(config):
    if config.getoption("schedules"):
        config.addinivalue_line("filterwarnings", "ignore:cp.async:matweld.BankConflictWarning")  # of forced tiles


@pytest.fixture(scope="session", autouse=True)
def other_schedules(pytestconfig):
    build, usual, wanted = nvrtc.compile_source, program.chosen_target, pytestconfig.getoption("schedules")
    nvrtc.compile_source = lambda source, arch, *rest: build(with_stand_in(source, arch), arch, *rest)
    if wanted:
        program.chosen_target = lambda given, device: card_for(wanted, device, sm_count=usual(given, device).sm_count)


def half_on_the_cpu(items):
    """Of a grid of params that a GPU runs in full, the simulator takes a checkerboard, with every value of each."""
    seen = collections.defaultdict(dict)
    for item in items:
        params = item.callspec.params if item.get_closest_marker("grid") else {}
        axes = [(seen[item.function, name], repr(value)) for name, value in params.items() if name != "device"]
        is_black = sum(values.setdefault(value, len(values)) for values, value in axes) % 2
        if not is_black or len(axes) < 2 or params["device"] != "cpu" or params.get("arch") == "sm_100a":
            yield item


def thinned(items):
    """A machine with no GPU takes every second case of such a test, from the first."""
    counts = collections.defaultdict(itertools.count)
    for item in items:
        is_thinned = item.get_closest_marker("thinned") and not item.get_closest_marker("gpu") and not is_available()
        if not is_thinned or not next(counts[item.function]) % 2:
            yield item


def pytest_collection_modifyitems(config, items):
    items[:] = thinned(half_on_the_cpu(items))
    if config.getoption("schedules"):
        takes_device = (item for item in items if "device" in item.fixturenames or item.get_closest_marker("gpu"))
        items[:] = [x for x in takes_device if not x.get_closest_marker("hopper") and "arch" not in x.fixturenames]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except ScheduleError as error:
        if item.config.getoption("schedules") and re.search("Hopper macro|lacks; compile for", str(error)):
            pytest.skip(str(error))
        raise


def pytest_collection_finish():
    """PyTorch's and pytest's objects last the whole run, so the garbage collector need not walk them each time."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="module", autouse=True)
def frozen_after_each_file():
    """So do the modules that a test has imported, and what it has left in PyTorch's caches."""
    yield
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not is_available():
        pytest.skip("needs a GPU")
    torch.manual_seed(0)


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """CPU tensors run in the simulator."""
    return request.param


@pytest.fixture
def card(arch, device):
    """For a test with the parameter `arch`."""
    if device == "cuda" and not runs_here(arch):
        pytest.skip(f"this GPU cannot run the schedules of {arch}")
    return card_for(arch, device)
