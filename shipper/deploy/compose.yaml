# A stack to try things on: PostgreSQL with the plugin, one Kafka broker, the shipper and Prometheus.
# It has a fixed password and no TLS, so its ports are published on the loopback address alone.
name: outbox

x-shipper: &shipper
  build:
    context: ../..
    dockerfile: shipper/deploy/Dockerfile
  environment:
    OUTBOX_DSN: host=postgres dbname=shop user=postgres password=postgres
    OUTBOX_BROKERS: kafka:19092
    OUTBOX_TOPIC: orders.lifecycle.v1
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  postgres:
    build:
      context: ../..
      dockerfile: shipper/deploy/postgres.Dockerfile
    environment:
      POSTGRES_DB: shop
      POSTGRES_PASSWORD: postgres
    ports: ["127.0.0.1:5432:5432"]
    healthcheck:
      # Over TCP, since the temporary server of the first start listens only on its socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=postgres]
      interval: 1s
      retries: 60

  kafka:
    image: &kafka-image docker.io/apache/kafka:4.1.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,INTERNAL://:19092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INTERNAL://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
    ports: ["127.0.0.1:9092:9092"]

  # The tool waits for the broker by itself.
  create-topic:
    image: *kafka-image
    entrypoint: [/opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092"]
    command: [--create, --if-not-exists, --topic, orders.lifecycle.v1, --partitions, "6"]
    depends_on: [kafka]

  init:
    <<: *shipper
    command: [init]
    depends_on:
      postgres: {condition: service_healthy}

  shipper:
    <<: *shipper
    restart: unless-stopped
    # A drain takes at most 20 s.
    stop_grace_period: 30s
    depends_on:
      init: {condition: service_completed_successfully}
      create-topic: {condition: service_completed_successfully}

  prometheus:
    image: docker.io/prom/prometheus:v3.5.0
    volumes: ["./prometheus:/etc/prometheus:ro"]
    ports: ["127.0.0.1:9090:9090"]
