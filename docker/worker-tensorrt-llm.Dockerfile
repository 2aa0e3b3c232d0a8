# A worker on NVIDIA's TensorRT-LLM release image. docs/tensorrt-llm.md names the image and the releases that work.
#   docker build -f docker/worker-tensorrt-llm.Dockerfile --build-arg BASE=<that image> \
#     -t segue-worker-tensorrt-llm:0.1.0 .
ARG BASE

FROM ${BASE}
COPY . /src
# Without the `tensorrt-llm` extra or constraints.txt, which would replace NVIDIA's own builds of TensorRT-LLM and torch.
# Segue admits the llguidance and transformers that TensorRT-LLM pins, and the build fails if pip would change them.
RUN python3 -m pip list --format freeze | grep -iE '^(llguidance|tokenizers|transformers)==' >/tmp/pinned.txt \
 && python3 -m pip install --no-cache-dir --constraint /tmp/pinned.txt "/src[tracing]" \
 && useradd --uid 10001 --create-home segue
ENV SEGUE_HOST=0.0.0.0 SEGUE_PORT=8000
USER 10001
EXPOSE 8000
# NVIDIA's image completes its environment in the file that BASH_ENV names. With `exec` the worker replaces the
# shell, and so SIGTERM reaches it and none of the engine's children.
ENTRYPOINT ["/bin/bash", "-c", "exec segue \"$@\"", "segue"]
CMD ["worker"]
