PYTHON ?= python3
VENV ?= .venv
DEVICE ?= cuda

# uv finds or downloads the Python of .python-version. It lives in an environment of its own, made by any Python.
TOOLS := $(abspath $(VENV))-uv
UV := "$(TOOLS)/bin/uv"
# Only wheels are installed, but for three packages of pure Python. So nothing is ever compiled.
INSTALL := $(UV) pip install --python "$(VENV)/bin/python" --only-binary :all: \
	--no-binary simlens-dm --no-binary lenstronomy --no-binary nflows

.PHONY: docs gpu run test lint

run: $(VENV)/.installed
	$(VENV)/bin/simlens run

test: $(VENV)/.installed-test
	OMP_NUM_THREADS=1 $(VENV)/bin/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(VENV)/.installed-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# The manual, as site/index.html. It runs the tutorial and the notebooks, and any warning or broken link fails it.
# Each notebook imports torch anew, which takes far longer unless Python may keep its bytecode.
docs: $(VENV)/.installed-docs
	rm -rf site build/docs
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(VENV)/bin/sphinx-build --quiet --fail-on-warning --conf-dir docs \
		--doctree-dir build/docs/doctrees . build/docs/site
	mv build/docs/site site

# The tests of DEVICE, then its benchmarks. It installs nothing, and runs a copy that is laid out as an installation is.
GPU_PYTHON = $(or $(if $(filter file,$(origin PYTHON)),$(wildcard $(VENV)/bin/python)),$(PYTHON))
gpu:
	rm -rf build/gpu && mkdir -p build/gpu
	cp -R simlens detector sensitivity inference tests benchmarks docs pyproject.toml build/gpu
	cp -R conf scripts build/gpu/simlens
	python=$$($(GPU_PYTHON) -c 'import sys; print(sys.executable)') && cd build/gpu || exit; \
	export PYTHONPATH="$$PWD$${PYTHONPATH:+:$$PYTHONPATH}"; \
	workers=$$("$$python" -c 'import xdist' 2>/dev/null && echo --numprocesses auto --maxprocesses 8 --dist loadfile); \
	OMP_NUM_THREADS=1 "$$python" -m pytest $$workers -k $(firstword $(subst :, ,$(DEVICE))) \
		$$(grep -rlw device tests --include 'test_*.py'); tested=$$?; \
	"$$python" benchmarks/gpu.py --device $(DEVICE) --out "$(CURDIR)/benchmarks/results/gpu.csv" && exit $$tested

# It starts outside the checkout, where pyenv would insist on a Python that may not be there yet.
$(VENV)/.created: .python-version
	cd / && $(PYTHON) -m venv --clear "$(TOOLS)"
	"$(TOOLS)/bin/pip" install --quiet uv
	$(UV) venv --quiet --clear --seed --no-project --python $$(cat .python-version) "$(VENV)"
	touch $@

$(VENV)/.installed: pyproject.toml $(VENV)/.created
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml $(VENV)/.created
	$(INSTALL) --editable ".[$*]"
	touch $@
