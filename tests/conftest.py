import gc
import os
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, settings

from matweld.runtime.device import is_available

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
torch.set_num_threads(1)

_cache = tempfile.TemporaryDirectory(prefix="matweld-tests-")
os.environ["MATWELD_CACHE_DIR"] = _cache.name


def pytest_collection_finish():
    """PyTorch's and pytest's objects last the whole run, so the garbage collector need not walk them each time."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not is_available():
        pytest.skip("needs a Hopper GPU")
    torch.manual_seed(0)


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """CPU tensors run in the simulator."""
    return request.param
