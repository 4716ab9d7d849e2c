# Jaeger v2 on one machine: spans from the Collector, kept on disk.

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:STACK_HOST:-127.0.0.1}:${env:JAEGER_OTLP_PORT:-14317}

# No batch processor: it would acknowledge spans that are still only in memory.
exporters:
  jaeger_storage_exporter:
    trace_storage: disk

extensions:
  jaeger_storage:
    backends:
      disk:
        badger:
          # By default Badger ignores the directories and is thrown away at exit.
          ephemeral: false
          directories:
            keys: ${env:STACK_DATA:-/data}/keys
            values: ${env:STACK_DATA:-/data}/values
          ttl:
            spans: ${env:JAEGER_RETENTION:-168h}
  jaeger_query:
    # Or Jaeger sends a trace of every search to whatever listens on localhost:4317.
    enable_tracing: false
    storage:
      traces: disk
    http:
      endpoint: ${env:STACK_HOST:-127.0.0.1}:${env:JAEGER_PORT:-16686}
    grpc:
      endpoint: ${env:STACK_HOST:-127.0.0.1}:${env:JAEGER_GRPC_PORT:-16685}

service:
  extensions: [jaeger_storage, jaeger_query]
  pipelines:
    traces:
      receivers: [otlp]
      exporters: [jaeger_storage_exporter]
  telemetry:
    metrics:
      level: none
