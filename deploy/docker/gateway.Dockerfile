# The gateway. With no --triton, it also runs the models itself, on the CPU.
FROM python:3.14-slim

ENV UV_SYSTEM_PYTHON=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 UV_CONSTRAINT=/lock/constraints.txt

# The dependencies have their own layer, which a change to the code or the models does not rebuild.
COPY pyproject.toml constraints.txt /lock/
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint /lock/constraints.txt uv \
    && uv pip install --requirements /lock/pyproject.toml --extra e57 --extra draco \
    && install -d -o 1000 -g 1000 /data

RUN --mount=type=bind,target=/source uv pip install --no-deps /source

# Compiled kernels go under HOME, the pod's only writable directory.
ENV HOME=/tmp

# With no --redis, the maps are kept here.
ENV POINTSERVE_DATA=/data
VOLUME /data

USER 1000:1000
EXPOSE 8080 50051
ENTRYPOINT ["pointserve"]
CMD ["serve", "--host=0.0.0.0"]
