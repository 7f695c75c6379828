# The image for kubernetes-job.yaml and kubernetes-deployment.yaml. From runsync's checkout:
#   docker build -f examples/Dockerfile -t registry.example.com/my-agent:1 .
FROM python:3.13-slim AS build
COPY pyproject.toml README.md /src/
COPY manifests /src/manifests
COPY runsync /src/runsync
COPY syncer /src/syncer
# An environment of its own keeps runsync's dependencies apart from the agent's.
RUN python -m venv /opt/runsync && /opt/runsync/bin/pip install --no-cache-dir /src

FROM python:3.13-slim
COPY --from=build /opt/runsync /opt/runsync
RUN ln -s /opt/runsync/bin/runsync /usr/local/bin/runsync \
    && useradd --uid 1000 --create-home agent \
    && install -d -o agent -g agent /work

# Install your own agent in place of this stand-in.
COPY examples/counting-agent.sh /usr/local/bin/agent

USER 1000
WORKDIR /work
# No shell comes first, so SIGTERM reaches runsync. With Docker alone, add --init and
# --stop-timeout 90 to `docker run`.
ENTRYPOINT ["runsync"]
CMD ["--help"]
