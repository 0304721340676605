PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2

ifeq ($(OS),Windows_NT)
RUN := $(VENV)/Scripts/python
else
RUN := $(VENV)/bin/python
endif

.PHONY: conformance demo test test-lowest test-mutations test-ray test-slow test-soak test-sweep lint lint-ansible test-arm
.PHONY: test-chips test-windows

demo: $(VENV)/.installed-demo
	$(RUN) -m onnxcl demo

test: $(VENV)/.installed-dev
	$(RUN) -m pytest -n $(WORKERS)

# The default suite on the oldest release of each dependency. `EXTRAS=cpu,tf,test,bench,slow` takes those too.
# Left out are the tests whose judge is too old: onnx 1.23 lacks their operators or its reference fails on them, and
# onnxruntime 1.30 does not truncate OneHot's indices, and lacks the newest forms of its own operators.
UNJUDGED = test_page.py test_activations.py::test_swish_and_the_gated_units_agree_with_the_reference \
	test_arithmetic.py::test_unary_functions_agree_with_the_reference \
	test_bit_packing.py::test_codes_are_packed_and_unpacked_as_by_the_reference \
	test_block_formats.py::test_random_bytes_decode_as_in_the_reference \
	test_resize.py::test_filters_and_policies_agree_with_the_reference \
	test_stateful.py::test_one_graph_serves_other_lengths test_creation.py::test_one_hot_agrees_with_onnxruntime \
	microsoft/test_block_quantized.py::test_lookups_agree microsoft/test_group_query.py::test_it_agrees_over_its_inputs \
	microsoft/test_contrib_schema.py::test_each_lowering_takes_the_inputs_and_attributes_of_onnxruntimes_schema
LOWEST ?= build/lowest
EXTRAS ?= cpu,tf,test
INSTALL_LOWEST = $(LOWEST)/bin/python -m pip install --quiet --constraint $(LOWEST)/constraints.txt
test-lowest:
	$(PYTHON) -m venv $(LOWEST)
	$(PYTHON) tests/lowest.py > $(LOWEST)/constraints.txt
	$(INSTALL_LOWEST) setuptools wheel
	$(INSTALL_LOWEST) --no-build-isolation --editable ".[$(EXTRAS)]"
	$(LOWEST)/bin/python -m pytest -n $(WORKERS) $(addprefix --deselect tests/operators/,$(UNJUDGED)) $(ONLY)

# One at a time: these tests install TensorFlow, export full-size networks, download models and take timings.
test-slow: $(VENV)/.installed-slow
	$(RUN) -m pytest -m slow

# Long runs, large graphs, kills and full disks: what docs/production.md promises.
test-soak: $(VENV)/.installed-dev
	$(RUN) -m pytest -m slow -s tests/faults --ignore tests/faults/test_wide_graphs.py

# 2,500 random graphs on each device. It takes about two hours, and goes on from its log: delete that after a change.
DEVICES ?= intel pocl
test-sweep: $(VENV)/.installed-dev
	mkdir -p build
	$(RUN) -m tests.faults.sweep --log build/sweep.log $(DEVICES)
	$(RUN) -m tests.faults.sweep --log build/sweep.log --moving --graphs 500 $(DEVICES)

# Mutated models, saved sessions, checkpoints, data files and requests. `make test-mutations ONLY=data` runs one kind.
test-mutations: $(VENV)/.installed-dev
	$(RUN) -m tests.trust --workers $(WORKERS) $(ONLY)

# A local cluster, on loopback alone. `make test-slow` includes it.
test-ray: $(VENV)/.installed-dev
	$(RUN) -m pytest -m slow -s tests/bridges/test_ray.py

# The core parity tests on Arm's Python and PoCL, under qemu. TESTS=… runs others.
TESTS ?= tests/arm/on_arm.py @tests/core.txt
test-arm: build/arm/bin/python build/arm/demo.onnx
	build/arm/bin/python -m pytest -p no:cacheprovider -v $(TESTS)

build/arm/bin/python: tests/arm/prepare.sh pyproject.toml | $(VENV)/pyvenv.cfg
	tests/arm/prepare.sh build/arm $(RUN)

# Exported by the host, where TensorFlow is quick.
build/arm/demo.onnx: models/data/fashion.keras | $(VENV)/.installed-demo
	mkdir -p $(@D)
	$(RUN) -m onnxcl convert $< -o $@

# Kernels through AMD's, Intel's and Mesa's compilers. MODELS="a.onnx b.onnx" takes other models, CHIPS=dg2 fewer chips.
test-chips: build/chips/.unpacked $(VENV)/.installed-dev
	$(RUN) -m tests.chips $(MODELS) --workers $(WORKERS) $(if $(CHIPS),--chips $(CHIPS))

build/chips/.unpacked: tests/chips/packages.txt
	rm -rf build/chips/results
	tests/debian_unstable.sh build/chips $$(cat $<)
	touch $@

# Windows's Python and Intel's Windows driver, under Wine. That has neither TensorFlow nor PoCL. TESTS=… runs others.
NOT_UNDER_WINE = keras or tensorflow or pocl or test_the_demo_classifies or test_convert_writes_a_valid_model
test-windows: TESTS = @tests/windows/selection.txt
test-windows: build/windows/python
	build/windows/python -m pytest -p no:cacheprovider -v -k "not ($(NOT_UNDER_WINE))" $(TESTS)

build/windows/python: tests/windows/prepare.sh pyproject.toml | $(VENV)/pyvenv.cfg
	tests/windows/prepare.sh build/windows $(RUN)

# The onnx package's node tests. `make conformance ONLY=resize` runs those whose names match.
conformance: $(VENV)/.installed-dev
	$(RUN) -m tests.conformance --workers $(WORKERS) "$(ONLY)"

# mypy and import-linter cannot follow setuptools' package-dir, so they read the package from a folder of links.
lint: $(VENV)/.installed-dev
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	rm -rf build/links
	mkdir -p build/links/onnxcl
	cd build/links/onnxcl && ln -s ../../../onnxcl/* ../../../converters ../../../kernels ../../../models .
	cd build/links && "$(abspath $(RUN))" -m mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p onnxcl
	cd build/links && "$(abspath $(dir $(RUN)))/lint-imports" ../../pyproject.toml --no-cache --no-logo

lint-ansible: build/ansible/.installed
	cd deploy/ansible && PATH="$(abspath build/ansible/bin):$$PATH" ansible-lint

build/ansible/.installed: deploy/ansible/requirements.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	touch $@

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11) and 'onnxcl needs Python 3.11 or later: try make PYTHON=python3.12')"
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/.installed-demo: pyproject.toml $(VENV)/pyvenv.cfg
	$(RUN) -m pip install --editable ".[cpu,tf]"
	touch $@

$(VENV)/.installed-dev: pyproject.toml $(VENV)/pyvenv.cfg
	$(RUN) -m pip install --editable ".[cpu,tf,dev]"
	touch $@ $(VENV)/.installed-demo

$(VENV)/.installed-slow: pyproject.toml $(VENV)/pyvenv.cfg
	$(RUN) -m pip install --editable ".[cpu,tf,dev,bench,slow]"
	touch $@ $(VENV)/.installed-dev $(VENV)/.installed-demo
