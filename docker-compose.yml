# POSTGRES_PASSWORD=$(openssl rand -hex 16) docker compose up --build
# docker compose exec api lowerdeck keys create ci
x-lowerdeck: &lowerdeck
  build: .
  init: true
  restart: unless-stopped
  environment:
    LOWERDECK_BROKER_URL: redis://redis:6379/0
    LOWERDECK_DATABASE_URL: postgresql://lowerdeck:${POSTGRES_PASSWORD:?choose a database password}@postgres/lowerdeck
  volumes:
    - data:/data
  depends_on:
    redis:
      condition: service_healthy
    postgres:
      condition: service_healthy

services:
  api:
    <<: *lowerdeck
    command: ["serve", "--host", "0.0.0.0", "--require-keys", "--workers", "0"]
    ports:
      - "127.0.0.1:8000:8000"

  worker:
    <<: *lowerdeck
    command: ["worker"]
    stop_grace_period: 75s # Longer than LOWERDECK_DRAIN_SECONDS.
    deploy:
      replicas: 2
    healthcheck:
      disable: true # The image's check asks the API, which a worker doesn't run.

  redis:
    image: redis:7-alpine
    restart: unless-stopped
    healthcheck:
      test: ["CMD", "redis-cli", "ping"]
      interval: 5s

  postgres:
    image: postgres:15-alpine
    restart: unless-stopped
    environment:
      POSTGRES_USER: lowerdeck
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a database password}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      test: ["CMD", "pg_isready", "-h", "127.0.0.1", "-U", "lowerdeck"]
      interval: 5s

volumes:
  data:
  database:
