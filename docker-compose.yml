# The Collector, Jaeger, Prometheus and Grafana on one machine: see docs/stack.md.
name: otel-train

x-service: &service
  restart: unless-stopped
  logging:
    driver: local
  depends_on:
    chown:
      condition: service_completed_successfully
    config:
      condition: service_completed_successfully

x-probe: &probe
  interval: 5s
  timeout: 3s
  retries: 12
  start_period: 30s

services:
  # A new named volume belongs to root, and the Collector and Jaeger run as 10001.
  chown:
    image: jaegertracing/jaeger:2.12.0
    user: "0:0"
    entrypoint: [chown, "10001:10001", /volumes/collector, /volumes/jaeger]
    network_mode: none
    volumes:
      - collector:/volumes/collector
      - jaeger:/volumes/jaeger

  # No server runs as the user who owns the clone, so none could read one made under umask 077.
  # Each gets a readable copy of its configuration, which every `docker compose up` renews.
  config:
    image: jaegertracing/jaeger:2.12.0
    user: "0:0"
    working_dir: /config
    entrypoint:
      - sh
      - -ec
      - |
        rm -rf copies/*/*
        cp -R clone/* copies
        chmod -R a+rX copies
    network_mode: none
    volumes:
      - ./collector:/config/clone/collector:ro
      - ./collector/prometheus:/config/clone/prometheus:ro
      - ./collector/grafana/datasources:/config/clone/datasources:ro
      - ./collector/grafana/dashboards:/config/clone/providers:ro
      - ./dashboards/json:/config/clone/dashboards:ro
      - config-collector:/config/copies/collector
      - config-prometheus:/config/copies/prometheus
      - config-datasources:/config/copies/datasources
      - config-providers:/config/copies/providers
      - config-dashboards:/config/copies/dashboards

  # This image holds one binary and no shell, so nothing in it can run a health check.
  collector:
    <<: *service
    image: otel/opentelemetry-collector-contrib:0.165.0
    command: [--config=/etc/otel-train/collector.yaml]
    environment:
      STACK_HOST: 0.0.0.0
      JAEGER_HOST: jaeger
      COLLECTOR_MEMORY_MIB: ${COLLECTOR_MEMORY_MIB:-1024}
      TRACE_FILES: ${TRACE_FILES:-20}
    ports:
      - ${OTLP_BIND:-127.0.0.1}:${OTLP_GRPC_PORT:-4317}:4317
      - ${OTLP_BIND:-127.0.0.1}:${OTLP_HTTP_PORT:-4318}:4318
      - 127.0.0.1:${COLLECTOR_HEALTH_PORT:-13133}:13133
    volumes:
      - config-collector:/etc/otel-train:ro
      - collector:/data

  jaeger:
    <<: *service
    # Grafana's Jaeger data source needs 2.20 or older. The dashboards' links need 2.18 or older,
    # as later search pages ignore `tag`, and would list other runs of the same name too.
    image: jaegertracing/jaeger:2.12.0
    command: [--config=/etc/otel-train/jaeger.yaml]
    environment:
      STACK_HOST: 0.0.0.0
      JAEGER_RETENTION: ${JAEGER_RETENTION:-168h}
    ports:
      - ${UI_BIND:-127.0.0.1}:${JAEGER_PORT:-16686}:16686
    volumes:
      - config-collector:/etc/otel-train:ro
      - jaeger:/data
    healthcheck:
      <<: *probe
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:16686/api/services"]

  prometheus:
    <<: *service
    image: prom/prometheus:v3.13.1
    command:
      - --config.file=/etc/otel-train/prometheus.yml
      - --storage.tsdb.path=/prometheus
    ports:
      - ${UI_BIND:-127.0.0.1}:${PROMETHEUS_PORT:-9090}:9090
    volumes:
      - config-prometheus:/etc/otel-train:ro
      - prometheus:/prometheus
    healthcheck:
      <<: *probe
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]

  grafana:
    <<: *service
    # Up to 13.1, the Jaeger and Prometheus data sources are built in, and need no download.
    image: grafana/grafana:13.1.0
    environment:
      # Anyone who reaches the port may look. Editing takes a login as admin.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:-admin}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/run.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
    ports:
      - ${UI_BIND:-127.0.0.1}:${GRAFANA_PORT:-3000}:3000
    volumes:
      - config-datasources:/etc/grafana/provisioning/datasources:ro
      - config-providers:/etc/grafana/provisioning/dashboards:ro
      - config-dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    healthcheck:
      <<: *probe
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]

volumes:
  collector:
  jaeger:
  prometheus:
  grafana:
  config-collector:
  config-prometheus:
  config-datasources:
  config-providers:
  config-dashboards:
