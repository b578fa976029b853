# PostgreSQL, a Prefect server, a Dask cluster and the jobs. Only the dashboard is published, and only on loopback.
# Beside this file, put DATA (a folder that user 1000 can write), DATABASE_PASSWORD (letters and digits) and
# DASHBOARD_PASSWORD (as admin:secret) in .env, then:  docker compose up --build
name: nirflow

x-nirflow: &nirflow
  build: {context: .., dockerfile: deployments/Dockerfile}
  restart: unless-stopped
  init: true

services:
  database:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: prefect
      POSTGRES_PASSWORD: ${DATABASE_PASSWORD:?}
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck: {test: [CMD, pg_isready, -h, 127.0.0.1, -U, prefect], interval: 5s, retries: 20}

  prefect:
    <<: *nirflow
    command: prefect server start --host 0.0.0.0
    depends_on: {database: {condition: service_healthy}}
    environment:
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://prefect:${DATABASE_PASSWORD:?}@database/prefect
      PREFECT_SERVER_API_AUTH_STRING: ${DASHBOARD_PASSWORD:?}
      PREFECT_SERVER_CORS_ALLOWED_ORIGINS: http://127.0.0.1:4200
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /home/nirflow/ui
    ports: ["127.0.0.1:4200:4200"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:4200/api/health')"]
      interval: 5s
      retries: 40

  scheduler:
    <<: *nirflow
    command: dask scheduler --no-dashboard

  worker:
    <<: *nirflow
    command: dask worker tcp://scheduler:8786 --no-dashboard --nthreads 2
    deploy: {replicas: 2}
    volumes: ["${DATA:?}:/data"]

  jobs:
    <<: *nirflow
    command: nirflow serve /jobs/cluster.yaml
    depends_on: {prefect: {condition: service_healthy}, worker: {condition: service_started}}
    environment:
      PREFECT_API_URL: http://prefect:4200/api
      PREFECT_API_AUTH_STRING: ${DASHBOARD_PASSWORD:?}
    stop_grace_period: 30s
    volumes: ["${DATA:?}:/data", "./jobs:/jobs:ro"]

volumes:
  database:
