# A worker with the transformers engine, for CPUs.
#   docker build -f docker/worker-transformers.Dockerfile -t segue-worker-transformers:0.1.0 .
ARG BASE=python:3.13-slim

FROM ${BASE}
RUN useradd --uid 10001 --create-home segue && python -m venv /opt/segue
ENV PATH=/opt/segue/bin:$PATH SEGUE_HOST=0.0.0.0 SEGUE_PORT=8000
# Name PyTorch's index of CPU builds here to leave out gigabytes of CUDA libraries.
ARG TORCH_INDEX_URL=
COPY constraints.txt /src/
RUN pip install --no-cache-dir --constraint /src/constraints.txt ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} torch
# The other dependencies come through a Segue with no code. A change to the code then makes only a small layer.
COPY pyproject.toml /src/
RUN touch /src/README.md && pip install --no-cache-dir --constraint /src/constraints.txt "/src[transformers,tracing]"
COPY . /src
RUN pip install --no-cache-dir --no-deps --force-reinstall /src
USER 10001
EXPOSE 8000
ENTRYPOINT ["segue"]
CMD ["worker"]
