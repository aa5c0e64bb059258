# The detector for text prompts, downloaded and converted. Only its directory reaches the image.
FROM python:3.14-slim AS detector

ENV UV_SYSTEM_PYTHON=1 UV_NO_CACHE=1 UV_CONSTRAINT=/lock/constraints.txt
COPY pyproject.toml constraints.txt /lock/
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint /lock/constraints.txt uv \
    && uv pip install --requirements /lock/pyproject.toml --extra train

RUN --mount=type=bind,target=/source --mount=type=cache,target=/root/.cache/huggingface \
    uv pip install --no-deps /source \
    && pointserve models pull partslip --models /srv/models \
    && chmod -R a+rX /srv/models

# Triton with the pipelines, the CUDA engine, and ONNX Runtime's GPU providers.
FROM nvcr.io/nvidia/tritonserver:26.07-py3

# The Triton kernel compiler builds its launchers with a C compiler when a model loads.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

# The base image's PYTHONPATH names DALI's directory, whose numpy would shadow the locked one.
ENV PYTHONPATH="" VIRTUAL_ENV=/opt/pointserve PATH=/opt/pointserve/bin:$PATH
ENV UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 UV_CONSTRAINT=/lock/constraints.txt

# The dependencies have their own layer, which a change to the code or the models does not rebuild.
# The two builds of ONNX Runtime own the same directory, so one replaces the other.
COPY pyproject.toml constraints.txt /lock/
# hadolint ignore=DL3013
RUN python3 -m venv /opt/pointserve \
    && pip install --no-cache-dir --constraint /lock/constraints.txt uv \
    && uv pip install --requirements /lock/pyproject.toml --extra gpu \
    && uv pip uninstall onnxruntime \
    && uv pip install --group /lock/pyproject.toml:onnx-gpu

COPY --from=detector /srv/models /srv/models
RUN --mount=type=bind,target=/source uv pip install --no-deps /source

# Compiled kernels go under HOME, the pod's only writable directory.
ENV HOME=/tmp POINTSERVE_MODELS=/srv/models
USER 1000:1000
EXPOSE 8001
ENTRYPOINT ["pointserve"]
CMD ["triton", "--host=0.0.0.0"]
