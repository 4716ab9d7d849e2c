# A Collector on each node of a large job: it batches what the node's ranks send, and passes it on
# to the gateway, which runs collector.yaml and token.yaml.
#   GATEWAY_ENDPOINT=http://monitor:4318 COLLECTOR_TOKEN=$(cat ~/.otel-train-token) \
#     STACK_DATA=/var/tmp/otel-train otelcol-contrib --config collector/node.yaml
# `python -m collector.native --build` prints the path of a suitable binary. Leave the ranks'
# endpoint at its default, and keep this running until its queue is empty. With a wrong token it
# drops spans, and only its own log says so.

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:STACK_HOST:-127.0.0.1}:${env:OTLP_GRPC_PORT:-4317}
      http:
        endpoint: ${env:STACK_HOST:-127.0.0.1}:${env:OTLP_HTTP_PORT:-4318}

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: ${env:COLLECTOR_MEMORY_MIB:-256}

exporters:
  otlp_http/gateway:
    endpoint: ${env:GATEWAY_ENDPOINT}
    headers:
      - name: Authorization
        value: Bearer ${env:COLLECTOR_TOKEN}
    retry_on_failure:
      max_elapsed_time: 0s
    sending_queue:
      storage: file_storage
      sizer: bytes
      queue_size: 268435456
      num_consumers: 2
      batch:
        sizer: bytes
        min_size: 1048576
        max_size: 2097152
        flush_timeout: 2s

extensions:
  file_storage:
    directory: ${env:STACK_DATA:-/data}/queue
    create_directory: true
    compaction:
      on_rebound: true
      directory: ${env:STACK_DATA:-/data}/queue
  health_check:
    endpoint: ${env:STACK_HOST:-127.0.0.1}:${env:COLLECTOR_HEALTH_PORT:-13133}

service:
  extensions: [file_storage, health_check]
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http/gateway]
    metrics:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http/gateway]
  telemetry:
    metrics:
      level: none
