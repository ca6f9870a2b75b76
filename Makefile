# `make demo` and `make test` do all their own set-up on Debian 12 or Ubuntu 24.04 and later.
PYTHON ?= python3
VENV := .venv
JOBS ?= $(shell nproc)
PIP := $(VENV)/bin/pip --disable-pip-version-check
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

# The first GPU's architecture, such as 89 or 90a. Empty if there is none.
GPU = $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
        | sed -nE '1{s/^9\.0$$/90a/p; s/^(8|9|[0-9]{2})\.([0-9])$$/\1\2/p}')

# $(call apt,PACKAGES) installs those that are missing.
define apt
@if command -v apt-get >/dev/null && ! dpkg -s $(1) >/dev/null 2>&1; then \
  sudo=$$([ "$$(id -u)" = 0 ] || echo sudo); \
  $$sudo apt-get update -qq && $$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qqy $(1); \
fi
endef

# $(call install,FOLDER,CMAKE OPTIONS) builds a wheel in that folder and installs it.
define install
rm -f $(1)/wheel/*.whl
CMAKE_ARGS="$(2) $(CMAKE_ARGS)" $(PIP) wheel . -v --no-build-isolation --no-deps -Cbuild-dir=$(1) -w $(1)/wheel
$(PIP) install -q --force-reinstall --no-deps $(1)/wheel/*.whl
endef

.PHONY: demo test test-built test-kernels test-sanitizers test-vllm test-sglang build lint clean

# Compiles for this machine's GPU alone, which is much quicker than the default build.
demo: $(VENV)/has-build
	$(call install,build/demo,$(if $(GPU),-DFOVEAL_CUDA=AUTO -DFOVEAL_CUDA_ARCHS=$(GPU),-DFOVEAL_CUDA=OFF))
	$(VENV)/bin/foveal demo

build: $(VENV)/has-build
	$(call apt,libgtest-dev libgmock-dev)
	$(call install,build/test,-DFOVEAL_TESTS=ON)
	rm -rf build/test/dist
	$(VENV)/bin/auditwheel repair -w build/test/dist build/test/wheel/*.whl

test: build
	$(MAKE) test-built
	$(MAKE) test-kernels

# What `make build` last built.
test-built: $(VENV)/has-test
	$(VENV)/bin/ctest --test-dir build/test --output-on-failure
	FOVEAL_CPU=baseline $(VENV)/bin/ctest --test-dir build/test --output-on-failure
	$(VENV)/bin/pytest -n $(JOBS)

# The GPU kernels on the host model of the card. It needs neither nvcc nor a GPU.
test-kernels: $(VENV)/has-build $(VENV)/has-test
	$(call apt,libboost-context-dev libgtest-dev libgmock-dev)
	$(VENV)/bin/cmake -B build/model -G Ninja -DFOVEAL_MODEL=ON -DFOVEAL_TESTS=ON \
	  -DPython_EXECUTABLE=$(CURDIR)/$(VENV)/bin/python $(CMAKE_ARGS)
	$(VENV)/bin/cmake --build build/model -j $(JOBS) --target _core foveal_model_tests
	build/model/foveal_model_tests --gtest_brief=1
	PYTHONPATH=$(CURDIR)/build/model $(VENV)/bin/pytest -n $(JOBS) -m model --every-kernel
	@# Several clusters share a tile only on a larger card.
	FOVEAL_MODEL_PROCESSORS=32 PYTHONPATH=$(CURDIR)/build/model $(VENV)/bin/pytest -m model -k 'further_clusters or share_the_clusters' tests/python/test_small_decodes.py

test-sanitizers: $(VENV)/has-build
	$(call apt,libgtest-dev libgmock-dev)
	$(VENV)/bin/cmake -B build/sanitize -G Ninja -DFOVEAL_CUDA=OFF -DFOVEAL_TESTS=ON -DFOVEAL_SANITIZE=ON
	$(VENV)/bin/cmake --build build/sanitize -j $(JOBS)
	$(VENV)/bin/ctest --test-dir build/sanitize --output-on-failure

test-vllm test-sglang: build $(VENV)/has-test
	bash .ci/check-engine $(@:test-%=%)

lint: $(VENV)/has-lint $(VENV)/has-test
	git ls-files '*.h' '*.cc' '*.cu' '*.cuh' | xargs $(VENV)/bin/clang-format --dry-run --Werror
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/ruff check
	$(VENV)/bin/mypy

clean:
	rm -rf build $(VENV)

$(VENV)/created:
	$(call apt,g++ git libhwy-dev python3-dev python3-venv)
	$(PYTHON) -m venv $(VENV)
	$(PIP) install -q 'pip>=25.1'
	@touch $@

# One of pyproject.toml's dependency groups.
$(VENV)/has-%: pyproject.toml $(VENV)/created
	$(PIP) install -q --no-compile --group $*
	@touch $@
