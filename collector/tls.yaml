# Add to collector.yaml where others can read the network: without TLS a token travels in clear.

receivers:
  otlp:
    protocols:
      grpc:
        tls: &tls
          cert_file: ${env:COLLECTOR_CERT_FILE}
          key_file: ${env:COLLECTOR_KEY_FILE}
      http:
        tls: *tls
