# Add to collector.yaml to send the spans to Tempo or a hosted back end as well, over OTLP/HTTP:
#   FORWARD_ENDPOINT=http://tempo:4318 make stack-native ARGS="--config collector/forward.yaml"
# Under compose, add --config=/etc/otel-train/forward.yaml and the variables below to the
# Collector's service.

exporters:
  otlp_http/forward:
    endpoint: ${env:FORWARD_ENDPOINT}
    headers:
      - name: ${env:FORWARD_HEADER:-Authorization}
        value: ${env:FORWARD_SECRET:-none}
    retry_on_failure:
      max_elapsed_time: 0s
    sending_queue:
      storage: file_storage
      sizer: bytes
      queue_size: 1073741824
      batch:
        sizer: bytes
        min_size: 262144
        max_size: 2097152
        flush_timeout: 1s

service:
  pipelines:
    traces/forward:
      receivers: [otlp]
      processors: [memory_limiter, filter/steps]
      exporters: [otlp_http/forward]
