# A whole farm on one machine. See docs/deployment.md.
#
#   farm init-env
#   docker compose up --build --wait                  # with a CPU worker
#   docker compose --profile gpu up --build --wait    # and a GPU worker
#   docker compose --profile tls up --build --wait    # and HTTPS for a team, at STACK_DOMAIN

name: trt-farm

x-settings: &settings
  FARM_DATABASE_URL: postgresql://farm:${STACK_POSTGRES_PASSWORD:?run farm init-env}@postgres:5432/farm
  FARM_BROKER_URL: redis://:${STACK_REDIS_PASSWORD:?run farm init-env}@redis:6379/0
  FARM_STORE_URL: s3://farm/blobs
  AWS_ENDPOINT_URL: http://s3-relay:8333
  AWS_REGION: us-east-1
  AWS_ACCESS_KEY_ID: farm
  AWS_SECRET_ACCESS_KEY: ${STACK_S3_PASSWORD:?run farm init-env}

x-build: &build
  context: .
  dockerfile: workers/Dockerfile
  args:
    FRONTENDS: ${STACK_FRONTENDS:-}

x-farm: &farm
  build: *build
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-often: &often
  interval: 5s
  timeout: 5s
  retries: 12

x-worker: &worker
  <<: *farm
  command: [farm, worker, --json]
  environment:
    <<: *settings
    FARM_CONCURRENCY: ${FARM_CONCURRENCY:-}
    FARM_MEMORY: ${FARM_MEMORY:-}
    FARM_BLOB_CACHE: ${FARM_BLOB_CACHE:-}
    FARM_TIMING_CACHE: ${FARM_TIMING_CACHE:-}
    FARM_LEASE_SECONDS: ${FARM_LEASE_SECONDS:-}
  # One home for the machine's workers, so that they share its memory and their copies of blobs.
  volumes: ["workers:/var/lib/farm", "gpu-locks:/run/lock/trt-farm"]
  depends_on:
    migrate: {condition: service_completed_successfully}
    postgres: {condition: service_healthy}
    redis: {condition: service_healthy}
    s3-relay: {condition: service_healthy}
  healthcheck:
    test: [CMD, farm, workers, --this-host]
    interval: 30s
    timeout: 20s
    start_period: 2m
  restart: unless-stopped
  stop_grace_period: 6h # a build's default timeout: SIGTERM lets running builds finish

services:
  redis:
    image: redis:7.2-bookworm
    user: redis
    # It keeps nothing, since workers send lost messages again. The password stays off its command line.
    command:
      - sh
      - -c
      - |
        exec redis-server - <<END
        requirepass $$REDISCLI_AUTH
        save ""
        END
    environment:
      REDISCLI_AUTH: ${STACK_REDIS_PASSWORD:?run farm init-env}
    ports: ["${STACK_ADDRESS:-127.0.0.1}:${STACK_REDIS_PORT:-6379}:6379"]
    healthcheck:
      <<: *often
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
    restart: unless-stopped

  postgres:
    image: postgres:17-bookworm
    user: postgres
    command: [postgres, -c, max_connections=500]
    environment:
      POSTGRES_USER: farm
      POSTGRES_PASSWORD: ${STACK_POSTGRES_PASSWORD:?run farm init-env}
    volumes: ["postgres:/var/lib/postgresql/data"]
    ports: ["${STACK_ADDRESS:-127.0.0.1}:${STACK_POSTGRES_PORT:-5432}:5432"]
    healthcheck:
      <<: *often
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, farm]
    restart: unless-stopped

  s3:
    image: chrislusf/seaweedfs:4.09 # its entry point hands /data to the user seaweed, and becomes that user
    # Only the S3 port asks for a key, and a gRPC port that changes the keys opens on every address that it
    # does (weed/command/s3.go). So the container has no network, and s3-relay serves its S3 socket.
    network_mode: none
    command:
      - server
      - -s3
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -s3.localSocket=/tmp/s3.sock
      - -s3.port.iceberg=0
      - -master.peers=none
      - -master.telemetry=false
      - -master.volumePreallocate=false
    environment:
      AWS_ACCESS_KEY_ID: farm
      AWS_SECRET_ACCESS_KEY: ${STACK_S3_PASSWORD:?run farm init-env}
    volumes: ["s3:/data", "s3-socket:/tmp"]
    healthcheck: &s3-answers
      <<: *often
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
    restart: unless-stopped

  s3-relay:
    image: alpine/socat:1.8.0.3
    command: [-b262144, "TCP-LISTEN:8333,fork,reuseaddr,nodelay,backlog=512", "UNIX-CONNECT:/tmp/s3.sock"]
    init: true
    cap_drop: [ALL]
    cap_add: [DAC_OVERRIDE] # the socket belongs to the user seaweed
    security_opt: ["no-new-privileges:true"]
    volumes: ["s3-socket:/tmp"]
    ports: ["${STACK_ADDRESS:-127.0.0.1}:${STACK_S3_PORT:-8333}:8333"]
    depends_on:
      s3: {condition: service_healthy}
    healthcheck: *s3-answers
    restart: unless-stopped

  migrate:
    <<: *farm
    command: [farm, db, upgrade]
    environment: *settings
    depends_on:
      postgres: {condition: service_healthy}

  worker: *worker

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build:
      <<: *build
      args:
        EXTRAS: trt
        TENSORRT: ${STACK_TENSORRT:-}
        FRONTENDS: ${STACK_FRONTENDS:-}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  dashboard:
    <<: *farm
    command: [farm, serve, --host, 0.0.0.0, --port, "8080"]
    environment:
      <<: *settings
      FARM_SERVE_TOKEN: ${FARM_SERVE_TOKEN:?run farm init-env}
      FARM_MAX_UPLOAD: ${FARM_MAX_UPLOAD:-}
    volumes: ["uploads:/var/lib/farm"] # so that an upload outlives the container
    ports: ["${STACK_ADDRESS:-127.0.0.1}:${STACK_DASHBOARD_PORT:-8080}:8080"]
    depends_on:
      migrate: {condition: service_completed_successfully}
    healthcheck:
      <<: *often
      test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:8080/healthz')"]
    restart: unless-stopped

  # The one service that is open to other machines. Caddy gets and renews the certificate by itself.
  proxy:
    image: caddy:2.11-alpine
    profiles: [tls]
    command: [caddy, reverse-proxy, --from, "${STACK_DOMAIN:-localhost}", --to, "dashboard:8080"]
    volumes: ["certificates:/data"]
    ports: ["80:80", "443:443"]
    depends_on:
      dashboard: {condition: service_healthy}
    healthcheck:
      <<: *often
      test: [CMD, nc, -z, 127.0.0.1, "443"]
    restart: unless-stopped

volumes:
  certificates:
  uploads:
  postgres:
  s3:
  s3-socket:
  workers:
  gpu-locks:
    name: trt-farm-gpu-locks # the same in every stack, since all on the machine share its GPUs
