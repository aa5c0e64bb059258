PYTHON ?= python3
PYTHON_VERSION := $(shell cat $(dir $(MAKEFILE_LIST)).python-version)
# The version that Triton's Python backend embeds in NVIDIA's image.
TRITON_PYTHON_VERSION := 3.12
BIN := .venv/bin
TRITON_ENVIRONMENT ?= .venv/triton
UV := .tools/uv/bin/uv
LOCK := constraints.txt
INSTALL := $(UV) pip install --constraints $(LOCK)
REGISTRY ?= localhost
# A node never pulls a tag that it has, so a build with uncommitted changes, such as your own models, gets a new one.
ifndef TAG
CHANGED := $(shell git status --porcelain -- . ':!deploy/k8s' 2>/dev/null | head -n 1)
TAG := $(shell git describe --always 2>/dev/null || echo dev)$(if $(CHANGED),-$(shell date -u +%Y%m%d%H%M%S))
endif

# Creates environment $(1) on Python $(2), which uv finds or downloads. PYENV_VERSION enables pyenv's shim for it.
create_environment = PYENV_VERSION=$(2) $(UV) venv --quiet --no-project --clear --seed --python $(2) $(1)

.PHONY: serve test lint install install-triton install-gpu lock protos images name-images

# Flags go in ARGS, as in: make serve ARGS="--port 9000"
serve: .venv/.serving
	exec $(BIN)/pointserve serve $(ARGS)

# OpenMP's threads spin while the other worker has a core, which makes training over three times as slow.
test: install
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 2 \
	  --dist loadgroup --no-loadscope-reorder $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/.developing install-triton

ifeq ($(shell uname -s),Linux)
install-triton: $(TRITON_ENVIRONMENT)/.installed
endif

install-gpu: .venv/.serving install-triton
	for environment in .venv $(TRITON_ENVIRONMENT); do \
	  $(INSTALL) --python $$environment --editable '.[gpu]' \
	  && $(UV) pip uninstall --python $$environment onnxruntime onnxruntime-gpu \
	  && $(INSTALL) --python $$environment --group onnx-gpu || exit; \
	done

# Moves every pin to its latest release. `make lock UPGRADE=` only follows edits to pyproject.toml.
UPGRADE ?= --upgrade
lock: | $(UV)
	$(UV) pip compile --quiet $(UPGRADE) --universal --python-version $(TRITON_PYTHON_VERSION) --no-annotate \
	  --custom-compile-command 'make lock' --all-extras --group onnx-gpu --output-file $(LOCK) pyproject.toml

# The code comes from protoc 3.19, whose output loads on vehicles' old protobuf and on the newest. It needs Python 3.10.
protos: install
	$(call create_environment,.tools/protoc,3.10)
	$(UV) pip install --quiet --python .tools/protoc --only-binary :all: grpcio-tools==1.48.2 'setuptools<80'
	.tools/protoc/bin/python -m grpc_tools.protoc -Iprotos --python_out=. pointserve/v1/pointserve.proto
	$(BIN)/python -m grpc_tools.protoc -Iprotos --pyi_out=. pointserve/v1/pointserve.proto

# Builds both images, pushes them if REGISTRY is given, and writes their names into deploy/k8s.
images:
	docker build -f deploy/docker/gateway.Dockerfile -t $(REGISTRY)/pointserve-gateway:$(TAG) .
	docker build -f deploy/docker/triton.Dockerfile -t $(REGISTRY)/pointserve-triton:$(TAG) .
ifneq ($(REGISTRY),localhost)
	docker push $(REGISTRY)/pointserve-gateway:$(TAG)
	docker push $(REGISTRY)/pointserve-triton:$(TAG)
endif
	$(MAKE) name-images TAG=$(TAG)

name-images:
	perl -pi -e 's|image: \S*/(pointserve-\w+):\S+|image: $(REGISTRY)/$$1:$(TAG)|' deploy/k8s/*.yaml deploy/jobs/*.yaml
ifdef PULL_SECRET
	perl -pi -e 's|imagePullSecrets: \[.*\]|imagePullSecrets: [{name: $(PULL_SECRET)}]|' deploy/k8s/*.yaml deploy/jobs/*.yaml
endif

# Outside the checkout, .python-version cannot make pyenv look for an interpreter that is not installed yet.
$(UV):
	cd / && $(PYTHON) -m venv --clear $(CURDIR)/.tools/uv
	.tools/uv/bin/pip install --quiet --constraint $(LOCK) uv

.venv/.python-$(PYTHON_VERSION): | $(UV)
	$(call create_environment,.venv,$(PYTHON_VERSION))
	touch $@

.venv/.serving: pyproject.toml $(LOCK) .venv/.python-$(PYTHON_VERSION)
	$(INSTALL) --python .venv --editable '.[e57,draco,ouster]'
	touch $@

.venv/.developing: pyproject.toml $(LOCK) .venv/.python-$(PYTHON_VERSION)
	$(INSTALL) --python .venv --editable '.[dev]'
	touch $@ .venv/.serving

$(TRITON_ENVIRONMENT)/pyvenv.cfg: | .venv/.python-$(PYTHON_VERSION)
	$(call create_environment,$(TRITON_ENVIRONMENT),$(TRITON_PYTHON_VERSION))

# NVIDIA's wheel holds a whole Triton server. Its dependencies would force NumPy 1, so they are left out.
$(TRITON_ENVIRONMENT)/.installed: pyproject.toml $(LOCK) $(TRITON_ENVIRONMENT)/pyvenv.cfg
	$(INSTALL) --python $(TRITON_ENVIRONMENT) --editable .
	$(UV) pip install --python $(TRITON_ENVIRONMENT) --no-deps --target $(TRITON_ENVIRONMENT)/tritonserver nvidia-pytriton==0.7.0
	touch $@
