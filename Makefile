# `make demo` and `make test` build their own environment in .venv.
# `make gpu` installs nothing: it uses the packages that PYTHON has. Its last lines need Torch-Pruning.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
SOURCES := setup.py $(shell find csrc -type f)
DATA_OPTION := $(if $(DATA),--data "$(DATA)")
WEIGHTS ?= random
BUILDS := tests/test_machine_code.py tests/test_package.py tests/test_sanitizers.py

.PHONY: demo test test-builds test-others lint gpu clean

demo: $(VENV)/built
	$(BIN)/python -m examples.demo $(DATA_OPTION)

# The tests that compile run beside the others, whose idle threads must then not spin.
test: lint
	OMP_WAIT_POLICY=PASSIVE $(MAKE) --no-print-directory -j2 -O test-builds test-others

test-builds:
	$(BIN)/python -m pytest $(BUILDS)

test-others:
	$(BIN)/python -m pytest $(addprefix --ignore=,$(BUILDS))

lint: $(VENV)/built
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/built: pyproject.toml $(SOURCES)
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "setuptools>=77" "torch>=2.11" torchvision pybind11 ninja numpy
	PATH="$(abspath $(BIN)):$$PATH" pip install --quiet --no-build-isolation --editable ".[dev]"
	touch $@

gpu: export PYTHONPATH := $(CURDIR)/python:$(PYTHONPATH)
gpu: BENCHMARK = --device cuda --out "$(OUT)" --weights "$(WEIGHTS)" $(DATA_OPTION)
gpu: STEP = $(PYTHON) -m benchmarks.step $(BENCHMARK) --batch 256 --rounds 5
gpu:
	$(if $(OUT),,$(error give a folder for the rows: make gpu OUT=DIR [DATA=DIR] [WEIGHTS=FILE]))
	$(PYTHON) -c "import torch; torch.cuda.init()"
	TORCH_CUDA_ARCH_LIST=$$($(PYTHON) -c "import torch; print(*torch.cuda.get_device_capability(), sep='.')") \
		$(PYTHON) setup.py --quiet build_ext --inplace
	$(PYTHON) -m pytest -q -m gpu --ignore tests/test_audio_files.py --junitxml "$(OUT)/tests.xml"
	$(PYTHON) -m benchmarks.codec $(BENCHMARK)
	$(PYTHON) -m benchmarks.binary --device cuda --out "$(OUT)"
	$(PYTHON) -m benchmarks.separable --device cuda --out "$(OUT)"
	$(PYTHON) -m benchmarks.convert_speed --device cuda --out "$(OUT)" --batches 1 256 --peers
	$(STEP) --methods slimtorch ratio=24 checkpoint
	$(STEP) --methods slimtorch ratio=12 checkpoint --bf16
	$(STEP) --methods slimtorch ratio=8 checkpoint --bf16 --model vit_base_patch16_224 --weights random
	$(PYTHON) -m benchmarks.prune_speed $(BENCHMARK) --bf16
	$(PYTHON) -m benchmarks.suite --device cuda --out "$(OUT)" --without large compiled

clean:
	rm -rf build dist *.egg-info python/slimtorch/*.so $(VENV)/built
