PYTHON ?= python3
VENV ?= .venv
DEVICE ?= cuda

# uv finds or downloads the Python of .python-version. It lives in an environment of its own, made by any Python.
TOOLS := $(abspath $(VENV))-uv
UV := "$(TOOLS)/bin/uv"
# Only wheels are installed, but for two packages of pure Python. So nothing is ever compiled.
INSTALL := $(UV) pip install --python "$(VENV)/bin/python" --only-binary :all: --no-binary simlens-dm --no-binary lenstronomy

.PHONY: run test lint

run: $(VENV)/.installed
	$(VENV)/bin/simlens run

test: $(VENV)/.installed-test
	OMP_NUM_THREADS=1 $(VENV)/bin/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(VENV)/.installed-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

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
