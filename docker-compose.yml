# Copy .env.example to .env first. docs/deployment.md has the rest.
name: cilcore

x-settings: &settings
  CIL_DATABASE_URL: postgresql://cil:${POSTGRES_PASSWORD:?set it in .env}@postgres/cil
  CIL_BROKER_URL: redis://:${REDIS_PASSWORD:?set it in .env}@redis:6379/0
  # These are passed on only if they are set.
  CIL_LEASE_SECONDS:
  CIL_ARTIFACTS_URL:
  AWS_ACCESS_KEY_ID:
  AWS_SECRET_ACCESS_KEY:
  AWS_DEFAULT_REGION:
  AWS_ENDPOINT_URL:

x-service: &service
  restart: unless-stopped
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local # It rotates.

x-part: &part
  <<: *service
  init: true
  environment: *settings
  volumes: ["data:/data"]
  depends_on:
    migrate: {condition: service_completed_successfully}
    redis: {condition: service_healthy}

x-worker: &worker
  <<: *part
  environment:
    <<: *settings
    HF_HOME: /data/huggingface
    HF_TOKEN:
    CIL_PLUGINS:
  volumes: ["data:/data", "./plugins:/home/cil/plugins:ro"]
  healthcheck:
    # Healthy while the database holds a fresh heartbeat from this container.
    test:
      - CMD
      - python
      - -c
      - |
        import os, socket, sys
        from cilcore.storage.sql import database
        from cilcore.storage.sql.queue import worker_registry
        with database.Database(os.environ["CIL_DATABASE_URL"]).read() as connection:
            hosts = [worker.host for worker in worker_registry.list_workers(connection, only_alive=True)]
        sys.exit(socket.gethostname() not in hosts)
    interval: 30s
    timeout: 20s
    start_period: 60s

services:
  postgres:
    <<: *service
    image: postgres:17
    user: postgres
    shm_size: 256mb
    environment:
      POSTGRES_USER: cil
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, since the server that creates the database listens only on a socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, cil]
      interval: 5s
      start_period: 60s

  redis:
    <<: *service
    image: redis:7
    user: redis
    # Nothing is saved: a message only wakes a worker, and a lost one is sent again.
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?set it in .env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env}
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 5s

  migrate:
    <<: *service
    build: {context: ., target: api}
    command: [cil, migrate]
    restart: "no"
    environment: *settings
    depends_on:
      postgres: {condition: service_healthy}

  api:
    <<: *part
    build: {context: ., target: api}
    environment:
      <<: *settings
      CIL_TOKEN: ${CIL_TOKEN:?set it in .env}
      CIL_PUBLIC_URL: ${CIL_PUBLIC_URL:-http://127.0.0.1:${CIL_PORT:-8000}}
    ports: ["${CIL_BIND:-127.0.0.1}:${CIL_PORT:-8000}:8000"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/healthz')"]
      interval: 10s
      timeout: 5s
      start_period: 30s

  worker:
    <<: *worker
    build:
      context: .
      target: worker
      args: {TORCH_INDEX_URL: "${TORCH_CPU_INDEX_URL:-}"}

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build:
      context: .
      dockerfile: Dockerfile.gpu
      args: {TORCH_INDEX_URL: "${TORCH_GPU_INDEX_URL:-}"}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${CIL_GPU:-0}"], capabilities: [gpu]}

volumes:
  postgres:
  data:
