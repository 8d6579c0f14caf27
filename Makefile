PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.14
PRETRAINED := tests/integrations/test_pretrained_models.py
WINDOWS_TORCH ?= 2.13.0
WINDOWS_TESTS := $(addprefix tests/,cli launch compare targets/cpu runtime/test_builds.py runtime/test_chains.py \
	cache/test_store.py contain/test_rerun.py lowering/test_reduction_ops.py lowering/test_moving_data.py)
KERNEL_TESTS := $(addprefix tests/lowering/,attention test_gpu_products.py test_scatters_and_scans.py) \
	tests/schedule/test_paired_columns.py

.PHONY: demo test lint test-gpu test-kernels test-tools test-models test-matrix \
	test-windows test-comfyui wheel bench scaling conformance

demo: $(INSTALLED)
	$(BIN)/python -m examples.train_unet $(ARGS)

test: lint
	$(BIN)/python -m pytest -n auto --dist worksteal $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# In the environment that is active, which must have a CUDA build of torch and `.[dev]`.
# It runs once under each of torch's allocators.
test-gpu: test-gpu-native test-gpu-cudaMallocAsync

test-gpu-%:
	PYTORCH_CUDA_ALLOC_CONF=backend:$* $(PYTHON) -m pytest -n auto --maxprocesses 8 --device cuda $(ARGS)

# Attention, products, scatters and scans: as PTX for older chips, and under NVIDIA's sanitizer.
test-kernels: test-sm86 test-sm75 test-memcheck test-racecheck

test-sm%:
	FIRESTEEL_CUDA_ARCH=$* $(PYTHON) -m pytest -n 3 --device cuda $(KERNEL_TESTS) $(ARGS)

# With this allocator, the sanitizer knows where each tensor ends.
SANITIZER := PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync compute-sanitizer \
	--target-processes all --kernel-name kns=firesteel --report-api-errors no

test-memcheck:
	$(SANITIZER) --tool memcheck --error-exitcode 1 \
		$(PYTHON) -m pytest -n 3 --device cuda $(KERNEL_TESTS) $(ARGS)

# Racecheck itself fails in cuBLAS's nvjet kernels unless it watches them too. It then reports races
# in those, so its log decides.
test-racecheck:
	mkdir -p build
	$(SANITIZER) --tool racecheck --kernel-name kns=nvjet --print-limit 0 --log-file build/races.log \
		$(PYTHON) -m pytest -n 3 --device cuda $(KERNEL_TESTS) $(ARGS)
	grep 'RACECHECK SUMMARY' build/races.log
	! grep -E 'firesteel_|Sanitizer Error' build/races.log

test-tools: .venv/integrations
	$(BIN)/python -m pytest -m slow --ignore $(PRETRAINED) $(ARGS)

test-models: .venv/integrations
	$(BIN)/python -m pytest -m slow $(PRETRAINED) $(ARGS)

# The two ends of every range that we accept, each in an environment of its own.
test-matrix:
	$(call test_in,.venv-oldest,$(OLDEST_PYTHON),"torch==2.6.*" "llvmlite==0.45.*")
	$(call test_in,.venv-newest,$(NEWEST_PYTHON),torch llvmlite)

define test_in
$(2) -m venv $(1)
$(1)/bin/python -m pip install --quiet --upgrade $(3) --editable ".[dev]"
$(1)/bin/python -m pytest -n auto --dist worksteal $(ARGS)
endef

test-windows: wheel
	tools/test_windows.sh $(BIN)/python $(WINDOWS_TORCH) -n 2 --dist worksteal $(WINDOWS_TESTS) $(ARGS)

# In ComfyUI's own environment, which must have Firesteel and pytest.
test-comfyui:
	COMFYUI=$(or $(COMFYUI),$(error Name ComfyUI's folder: make test-comfyui COMFYUI=folder)) \
		$(PYTHON) -m pytest -m slow tests/integrations/comfyui/test_real_server.py $(ARGS)

wheel: $(INSTALLED)
	rm -f dist/firesteel-*.whl
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir dist .

conformance: $(INSTALLED)
	$(BIN)/python -m sweeps.conformance $(ARGS)
	$(BIN)/python -m sweeps.programs $(ARGS)
	$(BIN)/python -m sweeps.python_programs $(ARGS)
	$(BIN)/python -m sweeps.products $(ARGS)

bench: .venv/peers
	$(BIN)/python -m benchmarks $(ARGS)

scaling: $(INSTALLED)
	$(BIN)/python -m benchmarks.scaling $(ARGS)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	$(BIN)/python -m compileall -q src
	touch $@

# timm needs torchvision, which must come from the same index as torch.
.venv/integrations: $(INSTALLED)
	$(BIN)/python -m pip install --quiet torch==2.13.0 --editable ".[integrations]"
	touch $@

# OpenVINO depends on a package that reports its use. It runs without that.
.venv/peers: $(INSTALLED)
	$(BIN)/python -m pip install --quiet torch==2.13.0 --editable ".[peers]"
	$(BIN)/python -m pip uninstall --quiet --yes openvino-telemetry
	touch $@
