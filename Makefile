PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
LINTERS := .venv/linters
KUBERNETES := .venv/kubernetes
RECIPES := .venv/recipes

.PHONY: install serve test quick bench gpu-check lint lint-container check-chart recipes format pin

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	mkdir -p .venv/typing/gradsight
	for package in app explain models; do ln -sfn ../../../$$package .venv/typing/gradsight/$$package; done
	touch $@

serve: install
	$(BIN)/gradsight serve $(ARGS)

# Three workers keep two cores busy, since many tests wait for a server. They get one torch thread
# each, or their threads would spin while they wait for a core.
# The tests start many processes, and under PYTHONDONTWRITEBYTECODE each would compile the source.
test: lint
	$(BIN)/python -m compileall -q app explain models
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --no-loadscope-reorder $(ARGS)

quick: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 -m 'not (slow or process or browser)' $(ARGS)

bench: install
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python benchmarks/library.py $(ARGS)
	$(BIN)/python benchmarks/service.py
	$(BIN)/python benchmarks/width.py

gpu-check: install
	$(BIN)/python benchmarks/gpu_check.py $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --quiet --noconftest tests/test_class_names.py

# Apart from `lint`, since these linters are not Python packages and need micromamba.
lint-container: $(LINTERS)/installed
	PATH="$(abspath $(LINTERS))/bin:$$PATH" .ci/lint-container

$(LINTERS)/installed: Makefile
	rm -rf $(LINTERS)
	micromamba create --quiet --yes --prefix $(abspath $(LINTERS)) --override-channels \
		--channel conda-forge docker-compose=5.5 kubernetes-helm=4.2 shellcheck=0.11 trivy=0.70
	touch $@

check-chart: install $(LINTERS)/installed $(KUBERNETES)/installed
	PATH="$(abspath $(LINTERS))/bin:$(abspath $(KUBERNETES))/bin:$$PATH" $(BIN)/python deploy/check_chart.py

$(KUBERNETES)/installed: Makefile
	rm -rf $(KUBERNETES)
	micromamba create --quiet --yes --prefix $(abspath $(KUBERNETES)) --override-channels \
		--channel conda-forge etcd kubernetes-client=1.34 kubernetes-server=1.34
	touch $@

# For the test of the manual's MLflow and FiftyOne recipes. FiftyOne needs older web libraries than
# ours, so they get an environment of their own, which borrows the rest from .venv.
recipes: $(RECIPES)/installed

$(RECIPES)/installed: $(INSTALLED)
	rm -rf $(RECIPES)
	$(BIN)/python -m venv --without-pip $(RECIPES)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(echo $(RECIPES)/lib/*/site-packages)/borrowed.pth"
	$(RECIPES)/bin/python -m pip install --quiet fiftyone==1.22.1 mlflow-skinny==3.19.0 alembic
	micromamba create --quiet --yes --prefix $(abspath $(RECIPES))/mongodb --override-channels \
		--channel conda-forge mongodb
	touch $@

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# torch's own GPU libraries differ by platform, so they are left to its requirements.
pin:
	$(BIN)/pip freeze --exclude-editable | grep -viE '^(nvidia|cuda|triton|gradsight)' > constraints.txt
