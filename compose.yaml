# docker compose up                          the starter model on the CPU, at 127.0.0.1:8080
# docker compose up cuda                     or vulkan: the same on a GPU
# docker compose --profile monitoring up     with Prometheus, and Grafana at 127.0.0.1:3000
# docker compose up router                   two replicas behind a router, at 127.0.0.1:8000
#
# Flags go into .env as variables, such as LLAMA_ARG_HF_REPO and LLAMA_ARG_CTX_SIZE.
name: slotwise

x-server: &server
  build: { context: ., target: cpu }
  env_file: [{ path: .env, required: false }]
  volumes: ["${MODELS:-models}:/models", "cache:/cache"]
  # Replies get 20 seconds to finish, and then the prompt cache is written to disk.
  stop_grace_period: 1m
  restart: unless-stopped
  init: true
  ulimits: { memlock: -1 } # for --mlock

x-published: &published
  <<: *server
  ports: ["127.0.0.1:8080:8080"]
  networks: { default: { aliases: [slotwise] } } # the name that Prometheus scrapes

services:
  cpu: *published

  cuda:
    <<: *published
    profiles: [cuda]
    build:
      context: .
      target: cuda
      args: { CUDA_ARCHITECTURES: "${CUDA_ARCHITECTURES:-}" } # such as 89; by default, all
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

  vulkan:
    <<: *published
    profiles: [vulkan]
    build: { context: ., target: vulkan }
    devices: [/dev/dri]
    group_add: ["${RENDER_GID:-video}"] # stat -c %g /dev/dri/renderD128

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    volumes: ["./configs/monitoring:/etc/prometheus:ro"]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true" # as a viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/slotwise.json
    volumes:
      - ./configs/monitoring/grafana/datasource.yml:/etc/grafana/provisioning/datasources/slotwise.yml:ro
      - ./configs/monitoring/grafana/provider.yml:/etc/grafana/provisioning/dashboards/slotwise.yml:ro
      - ./configs/monitoring/grafana/dashboard.json:/etc/grafana/dashboards/slotwise.json:ro
    ports: ["127.0.0.1:3000:3000"]

  replica-1:
    <<: *server
    profiles: [router]
    command: --cache-dir /cache/replica-1

  replica-2:
    <<: *server
    profiles: [router]
    command: --cache-dir /cache/replica-2
    depends_on: { replica-1: { condition: service_healthy } } # the model is downloaded once

  router:
    profiles: [router]
    build:
      context: configs/routers
      dockerfile_inline: |
        FROM python:3.12-slim
        COPY . /routers
        RUN pip install --no-cache-dir -c /routers/requirements.txt smg
        USER nobody
    command: >-
      sh /routers/smg.sh --host 0.0.0.0 --port 8000
      --worker-urls http://replica-1:8080 http://replica-2:8080
    ports: ["127.0.0.1:8000:8000"]
    depends_on: { replica-2: { condition: service_healthy } }

volumes:
  models:
  cache:
