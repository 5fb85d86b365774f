# Each target sets up what it needs in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
FUZZ_SECONDS ?= 60
SUITES ?= build/suites
# The sample of the slow tests changes with the source, and is the same for everyone who has that source.
SEED ?= $(shell git rev-parse --short HEAD:src 2>/dev/null || echo 0)
SAMPLE_SECONDS ?= 120

.PHONY: demo test test-gradients test-sample test-slow lint fuzz benchmark clean

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

$(VENV)/with-%: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable '.[$*]'
	touch $@

demo: $(VENV)/with-all
	$(BIN)/tfkiln inspect examples/waves/model.keras
	$(BIN)/python examples/waves/classify.py
	$(BIN)/tfkiln convert examples/waves/model.keras -o build/waves.tflite
	$(BIN)/tfkiln verify examples/waves/model.keras build/waves.tflite

test: $(VENV)/with-test
	$(BIN)/pytest --quiet --numprocesses auto

test-gradients: $(VENV)/with-test
	$(BIN)/pytest --quiet --numprocesses auto tests/ops --gradients --backends reference

test-sample: $(VENV)/with-test
	@echo "A sample of the slow tests. Repeat it with: make test-sample SEED=$(SEED)"
	$(BIN)/pytest --quiet --numprocesses auto -m 'slow and not very_slow' --shuffle $(SEED) --seconds $(SAMPLE_SECONDS)

test-slow: $(VENV)/with-test
	$(BIN)/pytest --quiet -m slow

lint: $(VENV)/with-lint $(VENV)/with-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

fuzz: $(VENV)/with-fuzz $(VENV)/with-test
	$(BIN)/python fuzz/make_seeds.py build/fuzz
	for corpus in build/fuzz/*/; do $(BIN)/python fuzz/fuzz.py $${corpus%/} -max_total_time=$(FUZZ_SECONDS) || exit; done
	$(BIN)/python fuzz/fuzz_text.py build/fuzz-text --seconds $(FUZZ_SECONDS)

# OpenVINO goes in without its dependencies, which leaves out its telemetry.
benchmark: $(VENV)/with-benchmark
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps openvino
	for suite in benchmark field pretrained; do \
	  $(BIN)/python benchmarks/build_cases.py benchmarks/recipes/$$suite.py $(SUITES)/$$suite --fixed && \
	  $(BIN)/python benchmarks/race.py latency $(SUITES)/$$suite \
	    --engines auto tf tf-xla tf-tflite onnxruntime openvino || exit; \
	done

clean:
	rm -rf build $(VENV)
