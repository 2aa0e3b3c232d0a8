# The router and the command line. It has no engine but `sim`.
#   docker build -f docker/router.Dockerfile -t segue-router:0.1.0 .
ARG BASE=python:3.13-slim

FROM ${BASE}
RUN useradd --uid 10001 --create-home segue && python -m venv /opt/segue
ENV PATH=/opt/segue/bin:$PATH SEGUE_HOST=0.0.0.0 SEGUE_PORT=8000
# The dependencies come first, through a Segue with no code. A change to the code then makes only a small layer.
COPY constraints.txt pyproject.toml /src/
RUN touch /src/README.md && pip install --no-cache-dir --constraint /src/constraints.txt "/src[tracing]"
COPY . /src
RUN pip install --no-cache-dir --no-deps --force-reinstall /src
USER 10001
EXPOSE 8000
ENTRYPOINT ["segue"]
CMD ["router"]
