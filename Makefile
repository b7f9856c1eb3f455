PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# A strict editable install links each file, so adding or removing one must install again.
PACKAGES := $(shell find cli frontends api tuning lowering runtime analysis scheduler codegen fusion -type d -not -name __pycache__)
INSTALLED := $(VENV)/.installed

# The tests of all that uses private parts of torch.
FRONT_ENDS := $(wildcard $(foreach name,backend* features fuse gradients losses outputs recipes refusals discontinuities torch_private,tests/*/test_$(name).py tests/*/*/test_$(name).py))

.PHONY: demo test test-cuda12 test-newest-torch lint fuzz sanitize install

demo: $(INSTALLED)
	$(BIN)/matweld demo

test: $(INSTALLED)
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

# With the oldest NVRTC that a CUDA 12 build of torch brings.
test-cuda12: $(INSTALLED)
	$(BIN)/pip install --quiet --upgrade --target build/cuda12 'cuda-bindings==12.9.*' 'nvidia-cuda-nvrtc-cu12==12.6.*'
	PYTHONPATH=build/cuda12 LD_PRELOAD=$(CURDIR)/build/cuda12/nvidia/cuda_nvrtc/lib/libnvrtc.so.12 \
	  $(BIN)/pytest -q tests/codegen/test_nvrtc.py tests/codegen/test_machine_code.py

# That build of torch takes 6 GB.
test-newest-torch:
	$(PYTHON) -m venv build/newest-torch
	build/newest-torch/bin/pip install --quiet torch==2.14.1 '.[dev]'
	build/newest-torch/bin/pytest -q -n auto --maxprocesses 8 --dist worksteal $(FRONT_ENDS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p matweld
	$(BIN)/lint-imports

# Without a GPU it runs in the simulator, which takes half an hour of one core.
fuzz: $(INSTALLED)
	$(BIN)/python tests/fuzz.py --count 3000

# Needs a GPU and the CUDA toolkit. cuda-bindings probes the driver for entry points, and those misses are no API errors.
sanitize: $(INSTALLED)
	for tool in memcheck synccheck; do \
	  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --report-api-errors no --target-processes all \
	    --error-exitcode 1 --kernel-name kns=matweld $(BIN)/python tests/fuzz.py --count 136 --small --no-guards || exit 1; \
	done

install: $(INSTALLED)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(INSTALLED): pyproject.toml $(PACKAGES) | $(BIN)/pip
	$(BIN)/pip install --quiet torch==2.13.0 --editable '.[dev]' --config-settings editable_mode=strict
	touch $@
