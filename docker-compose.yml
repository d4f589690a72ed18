# A console on one host. See docs/deployment.md. Any setting can go in a file named .env beside this one.
name: heldout

x-confined: &confined
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-heldout: &heldout
  <<: *confined
  init: true
  restart: unless-stopped
  env_file: [{ path: .env, required: false }]
  environment:
    HELDOUT_PUBLIC_URL: ${HELDOUT_PUBLIC_URL:-http://127.0.0.1:${WEB_PORT:-8000}}

x-worker: &worker
  <<: *heldout
  depends_on:
    web: { condition: service_healthy }
  # Jobs get their grace period, and then their outputs are stored.
  stop_grace_period: 10m
  shm_size: 2gb
  healthcheck:
    test: [CMD, with-secrets, worker-health]
    interval: 30s
    start_period: 2m

services:
  secrets:
    <<: *confined
    build: { context: ., target: web }
    entrypoint: [make-secrets]
    network_mode: none
    volumes: ["secrets:/secrets"]

  postgres:
    <<: *confined
    image: postgres:16
    user: postgres
    restart: unless-stopped
    command: [postgres, -c, max_connections=500]
    shm_size: 256mb
    environment:
      POSTGRES_USER: heldout
      POSTGRES_PASSWORD_FILE: /secrets/postgres_password
    depends_on:
      secrets: { condition: service_completed_successfully }
    volumes: ["secrets:/secrets:ro", "postgres:/var/lib/postgresql/data"]
    healthcheck:
      # By TCP, on which the server that only creates the database does not listen.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=heldout]
      interval: 5s
      start_period: 5m

  redis:
    <<: *confined
    image: redis:7.2
    user: redis
    restart: unless-stopped
    command: [sh, -c, 'exec redis-server --appendonly yes --requirepass "$$(cat /secrets/redis_password)"']
    depends_on:
      secrets: { condition: service_completed_successfully }
    volumes: ["secrets:/secrets:ro", "redis:/data"]
    healthcheck:
      test: [CMD-SHELL, 'REDISCLI_AUTH="$$(cat /secrets/redis_password)" redis-cli ping | grep -q PONG']
      interval: 5s

  web:
    <<: *heldout
    build: { context: ., target: web }
    ports: ["${WEB_ADDRESS:-127.0.0.1}:${WEB_PORT:-8000}:8000"]
    depends_on:
      postgres: { condition: service_healthy }
      redis: { condition: service_healthy }
    stop_grace_period: 1m
    volumes: ["secrets:/secrets:ro", "web:/home/heldout", "storage:/home/heldout/data/storage"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8000/readyz')"]
      interval: 10s
      start_period: 10m

  worker:
    <<: *worker
    build: { context: ., target: worker, args: { EXTRAS: "${EXTRAS:-train}", TORCH_BACKEND: "${TORCH_BACKEND-cpu}" } }
    command: [heldout, worker, --price-per-hour, "${CPU_PRICE:-0.10}"]
    volumes: ["secrets:/secrets:ro", "worker:/home/heldout", "storage:/home/heldout/data/storage"]

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build: { context: ., target: gpu-worker, args: { EXTRAS: "${EXTRAS:-train}" } }
    command: [heldout, worker, --price-per-hour, "${GPU_PRICE:-2.00}"]
    volumes: ["secrets:/secrets:ro", "gpu-worker:/home/heldout", "storage:/home/heldout/data/storage"]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

volumes:
  secrets:
  postgres:
  redis:
  storage:
  web:
  worker:
  gpu-worker:
