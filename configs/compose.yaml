# A server, two workers, PostgreSQL, Redis and Chroma on one machine. Only the server's port is published.
# Put three secrets in configs/.env, each from `openssl rand -hex 24`, and any providers' keys beside them:
#   WAYPOST_TOKEN=...  POSTGRES_PASSWORD=...  REDIS_PASSWORD=...
# Then: docker compose -f configs/compose.yaml up --build
name: waypost

x-waypost: &waypost
  build:
    context: ..
    dockerfile: configs/Dockerfile
  init: true
  restart: unless-stopped
  # Longer than worker.grace and than the slowest write, or a deploy can leave an outcome unknown.
  stop_grace_period: 90s
  env_file:
    - path: .env
      required: false
  environment:
    WAYPOST_DB: postgresql://waypost:${POSTGRES_PASSWORD:?Set it in configs/.env}@postgres/waypost
    WAYPOST_REDIS: redis://:${REDIS_PASSWORD:?Set it in configs/.env}@redis/0
    WAYPOST_MEMORY__CHROMA_URL: http://chroma:8000
    WAYPOST_TOKEN: ${WAYPOST_TOKEN:?Set it in configs/.env}
  depends_on:
    postgres: {condition: service_healthy}
    redis: {condition: service_started}
    chroma: {condition: service_started}
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/health/ready')"]
    interval: 10s
    timeout: 8s
    start_period: 60s

services:
  server:
    <<: *waypost
    command: [serve, --no-worker, --host, 0.0.0.0, --port, "8000"]
    ports: ["127.0.0.1:8000:8000"]

  worker:
    <<: *waypost
    command: [worker, --port, "8000"]
    deploy:
      replicas: 2

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: waypost
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set it in configs/.env}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, waypost]
      interval: 2s
      retries: 30

  # It saves nothing to disk: SQL has everything that matters.
  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?Set it in configs/.env}"]

  chroma:
    image: chromadb/chroma:1.5.9
    restart: unless-stopped
    volumes: ["chroma:/data"]

volumes:
  postgres:
  chroma:
