# Two images: `--target api`, which has no torch, and `--target worker`, for CPUs. Dockerfile.gpu is the GPU worker.
FROM python:3.14-slim AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source

FROM python:3.14-slim AS base
ENV CIL_HOME=/data PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
RUN useradd --create-home --uid 1000 cil && install -d -o cil -g cil -m 700 /data
WORKDIR /home/cil

FROM base AS api
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install "$(echo /wheel/*.whl)[api,s3]"
USER cil
EXPOSE 8000
CMD ["cil", "api", "--host", "0.0.0.0"]

FROM base AS worker
# torch.compile needs a C++ compiler.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
# The default torch brings gigabytes of CUDA libraries. An index of CPU builds leaves them out.
ARG TORCH_INDEX_URL=
RUN pip install ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} torch torchvision
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install "$(echo /wheel/*.whl)[worker,continuum,s3]"
USER cil
CMD ["cil", "worker", "--device", "cpu"]
