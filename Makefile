PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
# The tests start many interpreters, and each would compile what it imports again.
unexport PYTHONDONTWRITEBYTECODE
INSTALL ?= -c constraints.txt -e '.[dev]'
FLOORS := $(shell grep -oE '[][a-z._-]+>=[0-9.][^ ]*' settings.ini | sed "s/>=/==/; s/,[^;]*//; s/.*/'&'/")
CORE_TESTS := tests/data tests/train/test_parity.py tests/train/test_memory.py tests/train/test_layouts.py \
  tests/models tests/bundle tests/corpus/test_prepare.py tests/test_formats.py
# Old torch draws other dropout masks and samples, so it cannot repeat the numbers stored in tests/formats.
CORE_CASES := (not test_classifier_losses or 0-False) and not goes_on_from_its_checkpoint and not (an_export_of and muon)
# Tests run side by side, where the libraries' threads would only wait for each other.
ONE_THREAD := OMP_NUM_THREADS=1
PYTEST := $(ONE_THREAD) $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal
# Quarto from conda-forge must run activated. Without any Quarto, nbdev would try a download and sudo.
QUARTO := $(if $(shell command -v quarto),,micromamba run -p $(abspath .quarto-env))

.PHONY: setup constraints demo export lint test test-quick test-full test-notebooks test-slow test-cuda test-oldest docs test-docs readme benchmarks quarto

setup: $(VENV)/installed

$(VENV)/installed: settings.ini setup.py pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q $(INSTALL)
	touch $@

# The newest versions that settings.ini allows. torch's own GPU libraries differ by platform, and it pins them itself.
constraints:
	$(PYTHON) -m venv --clear .venv-newest
	.venv-newest/bin/python -m pip install -q --dry-run --ignore-installed --report .venv-newest/report.json '.[dev]'
	.venv-newest/bin/python .ci/constraints.py .venv-newest/report.json > constraints.txt
	rm -r .venv-newest

demo: setup
	$(BIN)/ulmfit-dist demo

export: setup
	$(BIN)/ruff format -q .
	$(BIN)/nbdev-clean
	rm -rf ulmfit_dist  # Or else the module of a notebook that has moved would stay
	$(BIN)/nbdev-export

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@copy=$$(mktemp -d) && cp -r nbs pyproject.toml $$copy && (cd $$copy && $(BIN)/nbdev-export) \
	  && diff -r -x __pycache__ $$copy/ulmfit_dist ulmfit_dist && rm -r $$copy \
	  || { echo "ulmfit_dist/ is not what the notebooks export. Run: make export"; exit 1; }

test: setup
	$(MAKE) --no-print-directory -j2 lint test-quick

test-quick: setup
	$(PYTEST) -m 'not (full or slow or site)'

test-full: test-notebooks
	$(PYTEST) -m 'full and not (slow or site)'

# One worker, which imports once. test-docs runs the pages that are skipped here.
test-notebooks: setup
	$(ONE_THREAD) $(BIN)/nbdev-test --n-workers 1 --skip-file-re '^([_.]|lora|0[0-9]_|evaluating|serving|own_models|language_models|reference)'
	$(ONE_THREAD) $(BIN)/nbdev-test nbs/api/hf/lora.ipynb  # Apart: peft imports bitsandbytes, which stops notebook_launcher

test-slow: docs
	$(BIN)/pytest -m slow

test-cuda: setup
	$(BIN)/pytest -m cuda

# The tests import a small part of these, so compiling the rest would be wasted.
.venv-oldest/floors: settings.ini
	$(PYTHON) -m venv .venv-oldest
	printf '%s\n' $(FLOORS) > $@.txt
	.venv-oldest/bin/python -m pip install -q --no-compile -r $@.txt
	touch $@

test-oldest: .venv-oldest/floors
	$(MAKE) setup VENV=.venv-oldest INSTALL="-r $<.txt -e '.[test]'"
	$(ONE_THREAD) .venv-oldest/bin/pytest -q --disable-warnings $(CORE_TESTS) -m 'not slow and not realdata' -k '$(CORE_CASES)'

quarto:
	@command -v quarto >/dev/null || test -x .quarto-env/bin/quarto || micromamba create -y -q -p $(abspath .quarto-env) -c conda-forge quarto \
	  || { echo "The docs need Quarto. Install it, or micromamba, which fetches it."; exit 1; }

# With more workers Quarto reads the whole project again for each page, which doubles the work.
docs: setup quarto
	$(QUARTO) $(BIN)/nbdev-docs --n-workers 1

test-docs: docs
	$(PYTEST) -m 'site and not slow' tests/site

readme: setup quarto
	for page in benchmarks index; do $(BIN)/nbdev-test --save nbs/$$page.ipynb || exit; done
	$(QUARTO) $(BIN)/nbdev-readme
	$(BIN)/python -c "import pathlib, re; p = pathlib.Path('README.md'); p.write_text(re.sub(r'\]\((?:\./)?([\w/]+)\.(?:ipynb|html)(\x23[\w-]+)?\)', r'](nbs/\1.ipynb\2)', p.read_text()))"

benchmarks: setup
	$(BIN)/python benchmarks/run.py $(NAMES)
