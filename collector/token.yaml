# Add to collector.yaml when other hosts send to it: requests need "Authorization: Bearer <token>".
# Without COLLECTOR_TOKEN the Collector does not start.

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:OTLP_HOST:-0.0.0.0}:${env:OTLP_GRPC_PORT:-4317}
        auth:
          authenticator: bearertokenauth
      http:
        endpoint: ${env:OTLP_HOST:-0.0.0.0}:${env:OTLP_HTTP_PORT:-4318}
        auth:
          authenticator: bearertokenauth

extensions:
  bearertokenauth:
    token: ${env:COLLECTOR_TOKEN}

service:
  # Lists are replaced, not merged.
  extensions: [file_storage, health_check, bearertokenauth]
