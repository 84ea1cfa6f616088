PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=

BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

# Every recent Intel GPU has a render node with Intel's vendor id; WSL2 has none, so set
# DEVICE=xpu there. DEVICE=cpu forces the CPU device.
RENDER_NODES := $(wildcard /sys/class/drm/renderD*/device/vendor)
DEVICE ?= $(or $(filter xpu cpu,$(VLLM_ARC_DEVICE)),$\
  $(if $(and $(RENDER_NODES),$(shell grep -l 0x8086 /dev/null $(RENDER_NODES))),xpu,cpu))

INSTALLED := .venv/.installed-$(DEVICE)
BUILT := build/.built
SIMULATOR := build/.simulator
SOURCES := CMakeLists.txt $(wildcard tools/*.py csrc/*/*.[ch]pp csrc/*/*/*.hpp)
SIMULATOR_SOURCES := $(wildcard tools/simulator/csrc/*)
CXX_FILES := $(filter csrc/%,$(SOURCES)) $(SIMULATOR_SOURCES) $\
  $(wildcard tools/estimate/*.hpp tests/*/*.[ch]pp tests/*/*.c tests/*/*.cuh)

.PHONY: setup serve wheel test test-driver test-image test-install test-slow lint format isa \
  simulator simulate sweep estimate bench rehearse clean

setup: $(BUILT)
ifeq ($(DEVICE),cpu)
	@echo "No Intel GPU is in use: vllm-arc runs on the SYCL CPU device."
endif

$(INSTALLED): pyproject.toml tools/install tools/install-package
	PYTHON="$(PYTHON)" tools/install $(DEVICE)
	@touch $@

$(BUILT): $(INSTALLED) $(SOURCES)
	"$(BIN)/cmake" -S . -B build/cmake -G Ninja -DPython_EXECUTABLE="$(BIN)/python"
	"$(BIN)/cmake" --build build/cmake
	@touch $@

$(SIMULATOR): $(INSTALLED) $(SIMULATOR_SOURCES) tools/simulator/CMakeLists.txt csrc/launcher/arguments.hpp
	"$(BIN)/cmake" -S tools/simulator -B build/simulator -G Ninja -DPython_EXECUTABLE="$(BIN)/python"
	"$(BIN)/cmake" --build build/simulator
	@touch $@

serve: setup
	VLLM_ARC_DEVICE=$(DEVICE) "$(BIN)/vllm" serve $(MODEL) --device $(DEVICE) --host 127.0.0.1 $(ARGS)

wheel: setup
	"$(BIN)/uv" build --wheel --python "$(BIN)/python" \
	  -C cmake.define.PREBUILT_KERNELS="$(CURDIR)/vllm_arc/_kernels" $(ARGS)

# Without bytecode, each process that a test starts would compile torch and vLLM again.
# The tests of a file run in one process, where they share its engines and servers.
test: export PYTHONDONTWRITEBYTECODE =
test: setup simulator lint
	"$(BIN)/pytest" -n auto --dist loadfile $(ARGS)

test-driver: export PYTHONDONTWRITEBYTECODE =
test-driver: setup
	"$(BIN)/pytest" tests/driver -m "" $(ARGS)

test-image: setup
	"$(BIN)/pytest" tests/deploy/images.py $(ARGS)

test-install: setup
	"$(BIN)/pytest" tests/deploy/installations.py $(ARGS)

test-slow: export PYTHONDONTWRITEBYTECODE =
test-slow: setup simulator
	"$(BIN)/pytest" -m slow $(ARGS)

sweep: export PYTHONDONTWRITEBYTECODE =
sweep: setup
	"$(BIN)/python" -m tests.sweep $(ARGS)

lint: $(INSTALLED)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	@"$(BIN)/clang-format" --dry-run -Werror $(CXX_FILES)

format: $(INSTALLED)
	"$(BIN)/ruff" check --fix-only .
	"$(BIN)/ruff" format .
	@"$(BIN)/clang-format" -i $(CXX_FILES)

isa: setup
	"$(BIN)/python" -m tools.isa $(ARGS)

simulator: $(BUILT) $(SIMULATOR)

simulate: simulator
	@"$(BIN)/python" -m tools.simulator $(ARGS)

# The build reports on stderr, so that stdout holds nothing but the JSON of ARGS=--json.
estimate:
	@$(MAKE) --no-print-directory --silent simulator >&2
	@"$(BIN)/python" -m tools.estimate $(ARGS)

bench: setup
	"$(BIN)/python" -m benchmarks $(ARGS)

rehearse: $(INSTALLED)
	"$(BIN)/python" -m tests.rehearsal.build
	"$(BIN)/python" -m tests.rehearsal.run $(ARGS)

clean:
	rm -rf build dist vllm_arc/_kernels vllm_arc/_launcher*.so tools/simulator/*.so
