# Opens the two OTLP ports to other hosts, behind a token. From the repository's root:
#   docker compose -f docker-compose.yml -f collector/compose.cluster.yml up -d
services:
  collector:
    command:
      - --config=/etc/otel-train/collector.yaml
      - --config=/etc/otel-train/token.yaml
    environment:
      COLLECTOR_TOKEN: ${COLLECTOR_TOKEN:?set it to the secret that the ranks will send}
    ports: !override
      - ${OTLP_BIND:-0.0.0.0}:${OTLP_GRPC_PORT:-4317}:4317
      - ${OTLP_BIND:-0.0.0.0}:${OTLP_HTTP_PORT:-4318}:4318
      - 127.0.0.1:${COLLECTOR_HEALTH_PORT:-13133}:13133
