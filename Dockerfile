# The images of docker-compose.yml: `web`, `worker` and `gpu-worker`. See docs/deployment.md.
# Without BuildKit every stage above the target is built, so each image comes before what only the next one needs.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS base
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap ca-certificates git \
    && rm -rf /var/lib/apt/lists/*
# A new volume takes its owner from the folder that it covers.
RUN useradd --uid 10001 --create-home heldout \
    && install --directory --owner heldout --group heldout /secrets /home/heldout/data /home/heldout/data/storage
ENV PATH=/opt/heldout/bin:$PATH HELDOUT_DATA_DIR=/home/heldout/data PYTHONUNBUFFERED=1
WORKDIR /home/heldout
ENTRYPOINT ["with-secrets"]

FROM base AS compiler
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

# The libraries come before Heldout's own code, so that a change to that does not install them again.
FROM compiler AS libraries
ENV UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1 UV_PYTHON=/opt/heldout/bin/python UV_CONSTRAINT=/source/constraints.txt
WORKDIR /source
COPY constraints.txt pyproject.toml ./
RUN python -m venv /opt/heldout \
    && /opt/heldout/bin/pip install --no-cache-dir --constraint constraints.txt uv \
    && uv pip install --requirements pyproject.toml

# Heldout alone, laid out to be copied over the libraries.
FROM libraries AS program
COPY . .
RUN uv pip install --no-deps --prefix /program . && install --mode 755 deploy/* /program/bin

FROM base AS web
COPY --from=libraries /opt/heldout /opt/heldout
COPY --from=program /program /opt/heldout
USER 10001
CMD ["heldout", "up", "--no-worker", "--host", "0.0.0.0"]

FROM libraries AS cpu-libraries
ARG EXTRAS=train
ARG TORCH_BACKEND=cpu
RUN uv pip install ${TORCH_BACKEND:+--torch-backend=$TORCH_BACKEND} --requirements pyproject.toml --extra "$EXTRAS"

FROM base AS worker
COPY --from=cpu-libraries /opt/heldout /opt/heldout
COPY --from=program /program /opt/heldout
USER 10001
CMD ["heldout", "worker"]

FROM libraries AS gpu-libraries
ARG EXTRAS=train
RUN uv pip install --requirements pyproject.toml --extra "$EXTRAS"
# vLLM needs other versions of torch and transformers than the pinned ones.
COPY constraints-vllm.txt ./
RUN python -m venv /opt/vllm && /opt/vllm/bin/pip install --no-cache-dir --constraint constraints-vllm.txt vllm

# Triton compiles its kernels when they are first used.
FROM compiler AS gpu-worker
COPY --from=gpu-libraries /opt/heldout /opt/heldout
COPY --from=gpu-libraries /opt/vllm /opt/vllm
COPY --from=program /program /opt/heldout
ENV HELDOUT_VLLM_PYTHON=/opt/vllm/bin/python
USER 10001
CMD ["heldout", "worker"]
