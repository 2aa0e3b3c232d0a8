# A worker on vLLM's own image.
#   docker build -f docker/worker-vllm.Dockerfile -t segue-worker-vllm:0.1.0 .
ARG BASE=vllm/vllm-openai:v0.35.0

FROM ${BASE}
USER root
COPY . /src
# Without the `vllm` extra or constraints.txt, which would replace the image's own builds of vLLM and torch.
RUN uv pip install --system --no-cache "/src[tracing]" \
 && useradd --uid 10001 --create-home segue
ENV SEGUE_HOST=0.0.0.0 SEGUE_PORT=8000 SEGUE_ENGINE=vllm
USER 10001
EXPOSE 8000
ENTRYPOINT ["segue"]
CMD ["worker"]
