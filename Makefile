# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find csrc -name '*.cpp' -o -name '*.h' -o -name '*.cu')
CUDA := csrc/transport/common/cuda
KERNELS := $(basename $(notdir $(wildcard $(CUDA)/*.cu)))
NATIVE_TESTS := $(shell find tests -name '*.cpp' -o -name '*.h')

# The tests start hundreds of processes, so bytecode is cached. pip would compile far more than is used.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/pip install -q --no-compile

.PHONY: bench test test-all test-gpu test-rdma compare lint format stubs ptx build wheel frameworks clean

bench: build  ## A size sweep between two processes; ARGS goes to tensorxfer-bench
	$(BIN)/tensorxfer-bench $(ARGS)

PYTEST = $(BIN)/python -m pytest -n 3 --dist loadfile
test: build .venv/dev  ## One case of each test that is not slow; ARGS goes to pytest
	$(PYTEST) --sample=quick $(ARGS)

test-all: build frameworks  ## Every test on every route; ARGS goes to pytest
	$(PYTEST) $(ARGS)

# It installs nothing, and uses the packages of $(PYTHON): a GPU machine has its own, and may be offline.
# The session timeout makes a slow machine report what it has run, and fail, within 8 minutes.
# pytest's status is 5 if ARGS leaves a session with no test.
GPU_TESTS = TX_TEST_GPU=1 $(PYTHON) -m pytest tests/gpu -ra --timeout 100
test-gpu:  ## On a real GPU; needs torch, CuPy, ml_dtypes, nanobind, pytest with xdist and timeout, hypothesis and cloudpickle
	$(PYTHON) setup.py -q build_ext --inplace
	$(GPU_TESTS) -m "not whole_gpu" --session-timeout 300 \
	    -n auto --maxprocesses 6 --dist loadfile --no-loadscope-reorder $(ARGS); first=$$?; \
	$(GPU_TESTS) -m whole_gpu $(ARGS); \
	case $$first$$? in 00 | 05 | 50) ;; *) exit 1 ;; esac

# The sanitizers, the fuzzer and the simulation: see docs/testing.md.
include tests/native/targets.mk

# Each import costs seconds in the guest, so pytest loads no plug-in that it does not need.
test-rdma: build .venv/dev  ## ucx, nixl and auto over Soft-RoCE, in QEMU; ARGS goes to pytest
	tests/rdma/vm $(BIN)/python -m pytest tests/rdma/over_verbs.py -v \
	    --noconftest --disable-plugin-autoload -p pytest_timeout $(ARGS)

compare: build frameworks .venv/peers  ## Against MPI, NIXL and others; ARGS=--write-docs updates the docs
	$(BIN)/python -m pytest benchmarks $(ARGS)

lint: build .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/python .ci/check_includes.py
	$(BIN)/clang-format --dry-run --Werror $(NATIVE) $(NATIVE_TESTS)
	$(BIN)/python -m nanobind.stubgen -q -m tensorxfer._core -o build/_core.pyi
	diff tensorxfer/_core.pyi build/_core.pyi  # if they differ, run `make stubs`
	for kernel in $(KERNELS); do \
	    $(BIN)/python $(CUDA)/to_ptx.py $$kernel.cu | diff -q $(CUDA)/$$kernel.ptx.inc - || exit; \
	done  # and here, `make ptx`

format: .venv/dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE) $(NATIVE_TESTS)

stubs: build
	$(BIN)/python -m nanobind.stubgen -q -m tensorxfer._core -o tensorxfer/_core.pyi

ptx: .venv/dev
	for kernel in $(KERNELS); do \
	    $(BIN)/python $(CUDA)/to_ptx.py $$kernel.cu >$(CUDA)/$$kernel.ptx.inc || exit; \
	done

build: .venv/built  ## setup.py compiles only what has changed
	@$(BIN)/python setup.py -q build_ext --inplace

# The wheel is built from the sdist. auditwheel tags it for the oldest glibc that it can run on.
wheel: .venv/dev  ## A manylinux wheel in dist/, tested in a new environment; ARGS goes to .ci/check-wheel
	rm -rf dist build/wheel
	$(BIN)/python -m build --quiet --outdir build/wheel
	PATH="$(CURDIR)/$(BIN):$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl
	mv build/wheel/*.tar.gz dist
	.ci/check-wheel dist/*.whl $(ARGS)

clean:
	rm -rf .venv build dist *.egg-info tensorxfer/*.so

.venv/base: requirements/build.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) -r $<
	touch $@

.venv/built: .venv/base pyproject.toml
	@echo "Compiling the native core, which takes about 2 minutes on 2 cores."
	$(BIN)/pip install -q --no-build-isolation -e .
	touch $@

.venv/dev: requirements/dev.txt .venv/base
	$(INSTALL) -r $<
	touch $@

# A framework's environment has only the packages that differ, and sees those of .venv behind them.
SITE_PACKAGES = $(shell $(BIN)/python -c "import site; print(site.getsitepackages()[0])")
frameworks: .venv/verl/ready .venv/torchrl/ready
.venv/%/ready: requirements/%.txt .venv/dev
	$(PYTHON) -m venv --without-pip $(@D)
	echo "import site; site.addsitedir('$(SITE_PACKAGES)')" \
	    >$$(echo $(@D)/lib/*/site-packages)/dev.pth
	$(@D)/bin/python -m pip install -q --no-compile --no-warn-conflicts -r $<
	touch $@

.venv/peers: benchmarks/requirements.txt .venv/dev
	$(INSTALL) -r $<
	touch $@
