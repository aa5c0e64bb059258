# POINTSERVE_API_KEY=... docker compose -f deploy/docker/compose.yaml up --build
# With no GPU, the gateway runs the models: POINTSERVE_TRITON= ... up --build --no-deps gateway redis
name: pointserve

x-triton: &triton
  build: {context: ../.., dockerfile: deploy/docker/triton.Dockerfile}
  environment:
    POINTSERVE_THREADS: ${POINTSERVE_THREADS:-2}  # for each model instance
  shm_size: 8gb
  init: true  # otherwise SIGTERM is ignored while the models load
  stop_grace_period: 30s
  healthcheck:
    test: [CMD, pointserve, triton, --probe]
    start_period: 10m
    timeout: 40s
  restart: unless-stopped

x-gpu: &gpu
  resources:
    reservations:
      devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

services:
  gateway:
    build: {context: ../.., dockerfile: deploy/docker/gateway.Dockerfile}
    environment:
      POINTSERVE_API_KEY: ${POINTSERVE_API_KEY:?choose a key}
      POINTSERVE_REDIS: redis://redis:6379
      POINTSERVE_TRITON: "${POINTSERVE_TRITON-segment=triton-segment:8001,instances=triton-instance:8001,\
        classify=triton-partseg:8001,parts=triton-partseg:8001,locate=triton-placerec:8001}"
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:50051:50051"]
    depends_on: [redis, triton-segment, triton-instance, triton-partseg, triton-placerec]
    init: true
    stop_grace_period: 30s
    restart: unless-stopped
  triton-segment:
    <<: *triton
    command: [triton, --host=0.0.0.0, --tasks=segment, --engine=cuda]
    deploy: *gpu
  triton-instance:
    <<: *triton
    command: [triton, --host=0.0.0.0, --tasks=instances, --engine=cuda]
    deploy: *gpu
  triton-partseg:
    <<: *triton
    command: [triton, --host=0.0.0.0, "--tasks=classify,parts", --engine=cuda]
    deploy: *gpu
  triton-placerec:
    <<: *triton
    command: [triton, --host=0.0.0.0, --tasks=locate, --engine=cpu]
  redis:
    image: docker.io/library/redis:7.2-alpine
    command: [redis-server, --appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction]
    volumes: ["maps:/data"]
    restart: unless-stopped

volumes:
  maps:
