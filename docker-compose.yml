# The production shape. docs/how-to/deployment.md explains the variables.
name: twogear

x-twogear: &twogear
  build: .
  init: true
  restart: unless-stopped
  environment: &settings
    TWOGEAR_DATABASE_URL: postgresql://twogear_service:${TWOGEAR_SERVICE_PASSWORD:?see docs/how-to/deployment.md}@postgres:5432/twogear
    TWOGEAR_TEMPORAL_ADDRESS: temporal:7233
    TWOGEAR_TEMPORAL_NAMESPACE: ${TWOGEAR_TEMPORAL_NAMESPACE:-default}
    # Probes and metrics, with no key. The port is not published: only other containers reach it.
    TWOGEAR_METRICS_HOST: 0.0.0.0
    TWOGEAR_METRICS_PORT: 9464
    TWOGEAR_LOG_FORMAT: ${TWOGEAR_LOG_FORMAT:-text}
    OTEL_EXPORTER_OTLP_ENDPOINT: ${OTEL_EXPORTER_OTLP_ENDPOINT:-}
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9464/readyz')"]
    interval: 10s
    timeout: 5s
    start_period: 3m  # A worker's first start downloads the encoder and fits System 1.
  depends_on:
    migrate: {condition: service_completed_successfully}
    temporal-namespace: {condition: service_completed_successfully}

x-worker: &worker
  <<: *twogear
  command: [worker, --agent, /agent]
  environment:
    <<: *settings
    # For the example agent, whose own folder the container's user may be unable to write to.
    SHOP_DB: /var/lib/twogear/shop.db
  env_file:
    - {path: "${TWOGEAR_AGENT:-./examples/shop}/.env", required: false}
  volumes:
    - ${TWOGEAR_AGENT:-./examples/shop}:/agent
    - worker-home:/var/lib/twogear
    - models:/var/cache/twogear
  # Killing a worker in the middle of a write leaves that call's outcome unknown.
  stop_grace_period: 1m

x-temporal-tools: &temporal-tools
  image: temporalio/admin-tools:1.31.2
  entrypoint: [/bin/sh]
  volumes: ["./deploy:/deploy:ro"]

services:
  postgres:
    image: postgres:18
    restart: unless-stopped
    command: [postgres, -c, max_connections=300]
    shm_size: 256mb
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?see docs/how-to/deployment.md}
      TWOGEAR_OWNER_PASSWORD: ${TWOGEAR_OWNER_PASSWORD:?see docs/how-to/deployment.md}
      TWOGEAR_SERVICE_PASSWORD: ${TWOGEAR_SERVICE_PASSWORD:?see docs/how-to/deployment.md}
      TEMPORAL_DB_PASSWORD: ${TEMPORAL_DB_PASSWORD:?see docs/how-to/deployment.md}
    volumes:
      - postgres:/var/lib/postgresql
      - ./deploy/postgres-init.sql:/docker-entrypoint-initdb.d/twogear.sql:ro
    healthcheck:
      # Over TCP, which stays closed until the first-time set-up has finished.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, postgres]
      interval: 3s
      retries: 40

  temporal-schema:
    <<: *temporal-tools
    command: [/deploy/temporal-schema.sh]
    environment:
      SQL_PASSWORD: ${TEMPORAL_DB_PASSWORD:?see docs/how-to/deployment.md}
    depends_on:
      postgres: {condition: service_healthy}

  temporal:
    image: temporalio/server:1.31.2
    restart: unless-stopped
    environment:
      DB: postgres12
      DB_PORT: 5432
      POSTGRES_SEEDS: postgres
      POSTGRES_USER: temporal
      POSTGRES_PWD: ${TEMPORAL_DB_PASSWORD:?see docs/how-to/deployment.md}
      BIND_ON_IP: 0.0.0.0
      # Fixed for good at the first start. The image's default, 4, is for development.
      NUM_HISTORY_SHARDS: ${TEMPORAL_HISTORY_SHARDS:-512}
      DYNAMIC_CONFIG_FILE_PATH: /etc/temporal/config/dynamicconfig/twogear.yaml
      TEMPORAL_VERSION_CHECK_DISABLED: 1
    volumes:
      - ./deploy/temporal-dynamic-config.yaml:/etc/temporal/config/dynamicconfig/twogear.yaml:ro
    depends_on:
      temporal-schema: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, nc, -z, 127.0.0.1, "7233"]
      interval: 3s
      retries: 40

  temporal-namespace:
    <<: *temporal-tools
    command: [/deploy/temporal-namespace.sh]
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      NAMESPACE: ${TWOGEAR_TEMPORAL_NAMESPACE:-default}
    depends_on:
      temporal: {condition: service_healthy}

  temporal-ui:
    image: temporalio/ui:2.53.0
    restart: unless-stopped
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      TEMPORAL_DEFAULT_NAMESPACE: ${TWOGEAR_TEMPORAL_NAMESPACE:-default}
      TEMPORAL_DISABLE_NEWS_FETCH: "true"
      # It has no sign-in, and a job that is changed here is changed off the record.
      TEMPORAL_DISABLE_WRITE_ACTIONS: "true"
    ports: ["127.0.0.1:8233:8080"]
    depends_on:
      temporal: {condition: service_healthy}

  migrate:
    build: .
    command: [migrate]
    environment:
      TWOGEAR_DATABASE_URL: postgresql://twogear_owner:${TWOGEAR_OWNER_PASSWORD:?see docs/how-to/deployment.md}@postgres:5432/twogear
    depends_on:
      postgres: {condition: service_healthy}

  api:
    <<: *twogear
    command: [serve, --host, 0.0.0.0, --port, "8420"]
    environment:
      <<: *settings
      TWOGEAR_OIDC_ISSUER: ${TWOGEAR_OIDC_ISSUER:-}
      TWOGEAR_OIDC_CLIENT_ID: ${TWOGEAR_OIDC_CLIENT_ID:-}
      TWOGEAR_OIDC_CLIENT_SECRET: ${TWOGEAR_OIDC_CLIENT_SECRET:-}
      TWOGEAR_OIDC_ROLES_CLAIM: ${TWOGEAR_OIDC_ROLES_CLAIM:-}
      TWOGEAR_OIDC_TENANT_CLAIM: ${TWOGEAR_OIDC_TENANT_CLAIM:-}
    ports: ["127.0.0.1:8420:8420"]
    volumes: ["api-home:/var/lib/twogear"]

  worker: *worker

  worker-gpu:
    <<: *worker
    profiles: [gpu]
    command: [worker, --decisions, --device, cuda, --agent, /agent]
    build:
      context: .
      args: {EXTRA: gpu}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}

volumes:
  postgres:
  api-home:
  worker-home:
  models:
