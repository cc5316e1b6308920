# Every target sets up what it needs in .venv. docs/install.md describes them.
#   PYTHON  the interpreter that .venv is made from
#   WITH    further extras to install, as in `make demo WITH=cuda13`
#   ARGS    passed to the target's command, as in `make test ARGS='-k matmul'`

PYTHON ?= python3
BUILD_CONFIGURATIONS := sanitize sanitize-threads avx512 clang no-openmp no-avx arm

BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check --quiet
WHEEL := build/wheel/*.whl
# Directories count too: one changes when a file in it is deleted.
SOURCES := $(shell find src/backendops -name __pycache__ -prune -o ! -name '.*' -print)
# The stamp files left by installing the package with these extras.
installed = $(addprefix .venv/extra-,$(1) $(WITH))
export PATH := $(CURDIR)/$(BIN):$(PATH)
# Byte-compiling is most of pip's time, and Python does it on demand for the modules that it imports.
export PIP_COMPILE := 0
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test campaign lint bench-peers asv-quick asv-run asv-continuous asv-publish
.PHONY: install-ci architectures plugin macos packages clean $(BUILD_CONFIGURATIONS)
.NOTPARALLEL: # two pips must not write to one environment

install: .venv/package $(call installed)

install-ci: $(call installed,test-optional test lint asv)

demo: $(call installed,demo)
	$(BIN)/python examples/demo.py $(if $(FILE),"$(FILE)") $(ARGS)

# A file's tests stay in one process, as they share its costly fixtures.
test: $(call installed,test)
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

# `test` compiles the float32 CUDA kernels for sm_90.
architectures: $(call installed,test test-optional)
	BACKENDOPS_TEST_ARCHITECTURES="sm_75 sm_80 sm_120" \
		$(BIN)/python -m pytest -n 2 tests/gpu/test_compile.py -k registers $(ARGS)

campaign: $(call installed,test)
	BACKENDOPS_TEST_EXAMPLES=4000 BACKENDOPS_TEST_STEPS=10000 BACKENDOPS_TEST_EMULATOR=all \
		$(BIN)/python -m pytest tests/properties tests/process/test_memory.py \
		tests/gpu/test_conformance.py $(ARGS)

lint: $(call installed,lint)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	find src tests -name '*.pyx' -o -name '*.px[di]' | xargs $(BIN)/cython-lint
	$(BIN)/mypy

bench-peers: $(call installed,peers)
	$(BIN)/python -m peer_bench $(ARGS)

asv-quick asv-run asv-continuous asv-publish: $(call installed,asv) .venv/asv-machine

# The largest operands are slow to set up, and the ops' peakmem_call benchmarks already use them.
asv-quick:
	$(BIN)/asv check --python=same
	$(BIN)/asv run --python=same --quick --show-stderr \
		$(or $(ARGS),--bench '^(?!.*time_call.*2048x1024)')

asv-run:
	$(BIN)/asv run $(ARGS)

# The default factor, 1.1, is within the noise of a shared machine.
BASE ?= main
asv-continuous:
	$(BIN)/asv continuous --factor 1.3 $(ARGS) $(BASE) HEAD

asv-publish:
	$(BIN)/asv publish $(ARGS)

plugin: .venv/package
	sh examples/plugin/check.sh $(WHEEL)

$(BUILD_CONFIGURATIONS): $(call installed,test)
	tools/test_build.sh $@ $(ARGS)

macos: $(call installed,cross)
	tools/test_build.sh $@

packages: $(call installed,package)
	tools/packages.sh

clean:
	rm -rf .venv build src/*.egg-info

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit("backendops needs Python 3.11 or newer; name one, as in \
	`make PYTHON=python3.11 ...`" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv

.venv/build-tools: pyproject.toml | $(BIN)/pip
	$(BIN)/python tools/requirements.py build >$@.txt
	$(PIP) install --requirement $@.txt
	@touch $@

# With no isolation, build/ keeps its compiled modules, and only those that changed are built again.
.venv/package: .venv/build-tools setup.py $(SOURCES)
	@echo "Building backendops. The first time takes a few minutes."
	@rm -rf build/wheel && mkdir -p build/wheel
	@find build -path 'build/lib.*' -type f ! -name '*.so' -delete
	$(PIP) wheel --no-build-isolation --no-deps --wheel-dir build/wheel .
	$(PIP) install --force-reinstall --no-deps $(WHEEL)
	$(PIP) install $(WHEEL)
	@touch $@

.venv/extra-%: pyproject.toml | .venv/package
	$(PIP) install "$$(echo $(WHEEL))[$*]"
	@touch $@

.venv/asv-machine: | .venv/extra-asv
	$(BIN)/asv machine --yes
	@touch $@
