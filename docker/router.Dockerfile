# The router and the command line. It has no engine but `sim`.
#   docker build -f docker/router.Dockerfile -t segue-router:0.1.0 .
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
COPY . /src
RUN python -m venv /opt/segue \
 && /opt/segue/bin/pip install --no-cache-dir --constraint /src/constraints.txt "/src[tracing]"

FROM ${BASE}
RUN useradd --uid 10001 --create-home segue
COPY --from=build /opt/segue /opt/segue
ENV PATH=/opt/segue/bin:$PATH SEGUE_HOST=0.0.0.0 SEGUE_PORT=8000
USER 10001
EXPOSE 8000
ENTRYPOINT ["segue"]
CMD ["router"]
