# Takes OTLP from the ranks. Spans go to Jaeger and to files; Prometheus scrapes the metrics.
# token.yaml, tls.yaml and forward.yaml add to this file: pass each as one more --config.

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:STACK_HOST:-127.0.0.1}:${env:OTLP_GRPC_PORT:-4317}
      http:
        endpoint: ${env:STACK_HOST:-127.0.0.1}:${env:OTLP_HTTP_PORT:-4318}

processors:
  # Over the limit, senders are told to retry; their spans wait in their journals.
  memory_limiter:
    check_interval: 1s
    limit_mib: ${env:COLLECTOR_MEMORY_MIB:-1024}

  # These spans carry the table of steps for the report, and would only clutter Jaeger.
  filter/steps:
    error_mode: ignore
    trace_conditions:
      - scope.name == "otel_train.steps"

  # Jaeger labels and colours a row by its service alone, so each rank becomes a service.
  transform/rank:
    error_mode: ignore
    trace_statements:
      - >-
        set(resource.attributes["service.name"],
        Concat([resource.attributes["service.name"], resource.attributes["train.rank"]], "/rank-"))
        where resource.attributes["train.rank"] != nil

exporters:
  otlp_grpc/jaeger:
    endpoint: ${env:JAEGER_HOST:-127.0.0.1}:${env:JAEGER_OTLP_PORT:-14317}
    tls:
      insecure: true
    # Jaeger answers only after it has stored every span of a batch.
    timeout: 60s
    retry_on_failure:
      initial_interval: 1s
      max_interval: 10s
      max_elapsed_time: 0s
    # A request is acknowledged once it is in this queue, which outlives the process.
    sending_queue:
      storage: file_storage
      sizer: bytes
      queue_size: 1073741824
      num_consumers: 4
      # A request over HTTP may hold 20 MiB; Jaeger refuses more than 4 for good.
      batch:
        sizer: bytes
        min_size: 262144
        max_size: 2097152
        flush_timeout: 200ms

  # With rotation on, this exporter appends and does not buffer: a kill loses nothing acknowledged.
  file:
    path: ${env:STACK_DATA:-/data}/traces/traces.jsonl
    create_directory: true
    rotation:
      # Not much less: a request that does not fit in one file, as JSON, is refused.
      max_megabytes: 100
      max_backups: ${env:TRACE_FILES:-20}

  prometheus:
    endpoint: ${env:STACK_HOST:-127.0.0.1}:${env:COLLECTOR_METRICS_PORT:-8889}
    translation_strategy: UnderscoreEscapingWithSuffixes
    without_scope_info: true
    # With the time of the scrape instead, rates would beat against the export interval, and a
    # dead rank would look alive for as long as its last values are served.
    send_timestamps: true
    # The other resource attributes are on target_info.
    resource_constant_labels:
      included: [train.run.id, train.rank, train.replica, train.pipeline_stage, host.name]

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
    traces/jaeger:
      receivers: [otlp]
      processors: [memory_limiter, filter/steps, transform/rank]
      exporters: [otlp_grpc/jaeger]
    traces/files:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [file]
    metrics:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [prometheus]
  telemetry:
    metrics:
      readers:
        - pull:
            exporter:
              prometheus:
                host: ${env:STACK_HOST:-127.0.0.1}
                port: ${env:COLLECTOR_TELEMETRY_PORT:-8888}
                without_type_suffix: true
                without_units: true
