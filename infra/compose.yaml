# Ray, MLflow on PostgreSQL, an S3 server and the HTTP endpoint, on one machine. See docs/deployment.md.
# Ports are published on loopback only, and no secret has a default: write infra/.env first.
name: unhaze

x-image: &image
  image: unhaze:cpu
  pull_policy: never # the `bucket` service builds it, once
  init: true
  restart: unless-stopped

x-keys: &keys
  AWS_ACCESS_KEY_ID: unhaze
  AWS_SECRET_ACCESS_KEY: ${UNHAZE_S3_SECRET:?see docs/deployment.md}

x-storage: &storage
  <<: *keys
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1

x-node: &node
  <<: *storage
  MLFLOW_TRACKING_URI: http://mlflow:5000
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?see docs/deployment.md}

services:
  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    command:
      - server
      - -dir=/data
      # SeaweedFS's inner services ask for no key, so only its S3 gateway leaves the container.
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
    environment: *keys
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["s3:/data"]

  bucket:
    <<: *image
    build: {context: .., dockerfile: infra/Dockerfile, target: cpu}
    restart: on-failure
    command: [python, -c, "import s3fs; s3fs.S3FileSystem().makedirs('unhaze', exist_ok=True)"]
    environment: *storage
    depends_on: [s3]

  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${UNHAZE_POSTGRES_PASSWORD:?see docs/deployment.md}
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=mlflow]
      interval: 3s
      retries: 40
    volumes: ["postgres:/var/lib/postgresql/data"]

  mlflow:
    <<: *image
    command:
      - mlflow
      - server
      - --host=0.0.0.0
      - --port=5000
      - --workers=2
      - --allowed-hosts=mlflow:5000,localhost:5000,127.0.0.1:5000
      - --backend-store-uri=postgresql+psycopg2://mlflow@postgres:5432/mlflow
      - --artifacts-destination=s3://unhaze/mlflow
    environment:
      <<: *storage
      PGPASSWORD: ${UNHAZE_POSTGRES_PASSWORD:?see docs/deployment.md}
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    healthcheck:
      test: [CMD, wget, --quiet, --output-document=-, "http://127.0.0.1:5000/health"]
      interval: 5s
      start_period: 2m
    ports: ["127.0.0.1:5000:5000"]
    depends_on:
      bucket: {condition: service_completed_successfully}
      postgres: {condition: service_healthy}

  ray-head:
    <<: *image
    command: [ray, start, --head, --block, --num-cpus=0, --dashboard-host=0.0.0.0, --disable-usage-stats]
    environment: *node
    ports: ["127.0.0.1:8265:8265"]
    shm_size: 2gb
    depends_on:
      mlflow: {condition: service_healthy}

  ray-worker:
    <<: *image
    command: [ray, start, --block, "--address=ray-head:6379", "--num-cpus=${UNHAZE_WORKER_CPUS:-2}"]
    environment: *node
    deploy:
      replicas: ${UNHAZE_WORKERS:-2}
    shm_size: 2gb
    depends_on: [ray-head]

  # It runs a Ray of its own, so that a training or bulk job cannot take its cores.
  serve:
    <<: *image
    command: [unhaze, serve, --host=0.0.0.0, "--model=${UNHAZE_MODEL:-ipc}"]
    environment:
      <<: *storage
      MLFLOW_TRACKING_URI: http://mlflow:5000
      UNHAZE_API_TOKEN: ${UNHAZE_API_TOKEN:?see docs/deployment.md}
    healthcheck:
      test: [CMD, wget, --quiet, --output-document=-, "http://127.0.0.1:8000/healthz"]
      start_period: 2m
    ports: ["127.0.0.1:8000:8000"]
    shm_size: 2gb
    stop_grace_period: 75s
    depends_on:
      mlflow: {condition: service_healthy}

volumes:
  s3:
  postgres:
