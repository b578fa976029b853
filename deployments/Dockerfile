# From the top of the repository:  docker build -f deployments/Dockerfile -t nirflow .
FROM python:3.13-slim
COPY pyproject.toml README.md LICENSE /src/
COPY nirflow /src/nirflow
COPY flows /src/flows
COPY tasks /src/tasks
COPY storage /src/storage
RUN pip install --no-cache-dir "/src[s3]" && rm -r /src && useradd --create-home --uid 1000 nirflow
USER nirflow
ENV DO_NOT_TRACK=1 PREFECT_SERVER_ANALYTICS_ENABLED=false
CMD ["nirflow", "--help"]
