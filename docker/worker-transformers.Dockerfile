# A worker with the transformers engine, for CPUs.
#   docker build -f docker/worker-transformers.Dockerfile -t segue-worker-transformers:0.1.0 .
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
COPY constraints.txt /src/
# Name PyTorch's index of CPU builds here to leave out gigabytes of CUDA libraries.
ARG TORCH_INDEX_URL=
# In a step of its own, so that a change to Segue does not download it again.
RUN python -m venv /opt/segue \
 && /opt/segue/bin/pip install --no-cache-dir --constraint /src/constraints.txt \
    ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} torch
COPY . /src
RUN /opt/segue/bin/pip install --no-cache-dir --constraint /src/constraints.txt "/src[transformers,tracing]"

FROM ${BASE}
RUN useradd --uid 10001 --create-home segue
COPY --from=build /opt/segue /opt/segue
ENV PATH=/opt/segue/bin:$PATH SEGUE_HOST=0.0.0.0 SEGUE_PORT=8000
USER 10001
EXPOSE 8000
ENTRYPOINT ["segue"]
CMD ["worker"]
