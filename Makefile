PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
DATA ?= ../shared/data
BIN := $(VENV)/bin
ANY_PYTHON := $(or $(wildcard $(BIN)/python),$(PYTHON))
PIP_INSTALL := $(BIN)/pip install --quiet $(CONSTRAINTS:%=--constraint %) --editable
# The tiny models gain nothing from threads.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest
# A file stays in one process, with its fixtures.
PYTEST_ON_ALL_CORES := $(PYTEST) --numprocesses=auto --maxprocesses=4 --dist=loadfile
# Which part of a suite runs, as an expression of pytest's markers.
CASES := not nightly
INSTALL_EXTRAS := $(addprefix install-,bench dev lint test test-external test-gpu test-slow)

.PHONY: install $(INSTALL_EXTRAS) demo lint soak
.PHONY: test test-slow test-distributed test-external test-stand-in test-nightly test-newest
.PHONY: gpu-check gpu-tests gpu-timings gpu-wheels
.PHONY: bench bench-predict bench-serve bench-sweep bench-tools bench-data bench-quality tables
.PHONY: bench-adapters bench-decode bench-distil bench-features bench-long-rows bench-quantization
.PHONY: bench-feedback-scores bench-feedback-speed bench-generic

install: $(VENV)/installed-serve

# Each installs one extra of pyproject.toml. `install-dev` has everything.
$(INSTALL_EXTRAS): install-%: $(VENV)/installed-%

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP_INSTALL) .
	touch $@

$(VENV)/installed-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP_INSTALL) '.[$*]'
	touch $@ $(VENV)/installed

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

test: install-test
	$(PYTEST_ON_ALL_CORES) -m fast $(ARGS)

# A process either compiles Triton's kernels or interprets them.
test-slow: install-test-slow
	$(PYTEST_ON_ALL_CORES) -m 'slow and not interpreted and $(CASES)' $(ARGS)
	TRITON_INTERPRET=1 $(PYTEST_ON_ALL_CORES) -m 'slow and interpreted and $(CASES)' $(ARGS)

# Over NCCL if there is a GPU. With REQUIRE_GPUS=1, fewer than two GPUs are a failure.
test-distributed: install-test
	$(PYTEST) -m 'distributed and $(CASES)' --gpus=1 $(ARGS)

test-external: install-test-external
	$(PYTEST_ON_ALL_CORES) -m 'external and $(CASES)' $(ARGS)

# The GPU tests, on a stand-in device that has a CPU's values and CUDA's rules.
test-stand-in: install-test-gpu
	$(PYTEST_ON_ALL_CORES) -p tests.support.stand_in.device -m 'gpu and $(CASES)' --gpus=1 $(ARGS)

# The cases that those four targets leave out, such as the full matrix of layouts.
test-nightly:
	$(MAKE) --jobs=1 --keep-going CASES=nightly \
		test-distributed test-stand-in test-slow test-external

# Seeded faults in real jobs. Its own namespaces let it mount small disks to fill, without root.
soak: install-test
	OMP_NUM_THREADS=1 TORCH_CPP_LOG_LEVEL=ERROR \
		unshare --map-root-user --mount $(BIN)/python -m tests.soak $(ARGS)

# The newest megatron-core, which needs Python 3.12.
test-newest:
	$(MAKE) test-distributed PYTHON=python3.12 VENV=.venv-newest CONSTRAINTS=

# Where there is a network: the wheels that a GPU machine may lack, into build/gpu-wheels.
gpu-wheels:
	$(ANY_PYTHON) -m benchmarks.gpu.gather_wheels $(ARGS)

# Each installs nothing, ends within 8 minutes, and writes its results in $OUT or else in build/.
gpu-tests gpu-timings:
	$(ANY_PYTHON) -m benchmarks.gpu $(@:gpu-%=%) $(ARGS)

# One after the other, and the timings even if a test has failed.
gpu-check:
	$(MAKE) --jobs=1 --keep-going gpu-tests gpu-timings

lint: install-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install-bench
	$(BIN)/python -m benchmarks.training --data $(DATA) $(ARGS)

bench-predict: install-bench
	$(BIN)/python -m benchmarks.prediction --data $(DATA) $(ARGS)

bench-decode: install-bench
	$(BIN)/python -m benchmarks.decoding --data $(DATA) $(ARGS)

bench-long-rows: install-bench
	$(BIN)/python -m benchmarks.long_rows --data $(DATA) $(ARGS)

bench-features: install-bench
	$(BIN)/python -m benchmarks.features --data $(DATA) $(ARGS)

bench-serve: install-bench
	$(BIN)/python -m benchmarks.serving --data $(DATA) $(ARGS)

bench-tools: install-bench
	$(BIN)/python -m benchmarks.tool_calls $(ARGS)

bench-sweep: install-bench
	$(BIN)/python -m benchmarks.sweep --data $(DATA) $(ARGS)

bench-feedback-speed: install-bench
	$(BIN)/python -m benchmarks.feedback_speed --data $(DATA) $(ARGS)

bench-feedback-scores: install-bench
	$(BIN)/python -m benchmarks.feedback_scores --data $(DATA) $(ARGS)

bench-generic: install-bench
	$(BIN)/python -m benchmarks.generic --data $(DATA) $(ARGS)

bench-data: install-bench
	$(BIN)/python -m benchmarks.data --data $(DATA)/clinc-domain $(ARGS)

bench-quality: install-bench
	$(BIN)/python -m benchmarks.quality --data $(DATA) $(ARGS)

bench-adapters: install-bench
	$(BIN)/python -m benchmarks.adapters --data $(DATA) $(ARGS)

bench-distil: install-bench
	$(BIN)/python -m benchmarks.distillation --data $(DATA) $(ARGS)

bench-quantization: install-bench
	$(BIN)/python -m benchmarks.quantization --data $(DATA) $(ARGS)

# The docs' tables, from benchmarks/results/.
tables: install-bench
	$(BIN)/python -m benchmarks.tables
