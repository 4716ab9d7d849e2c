# Add to collector.yaml where others can read the network: without TLS a token travels in clear.
# Set the two variables below, and give the jobs an https:// address. With your own certificate
# authority, they also need OTEL_EXPORTER_OTLP_CERTIFICATE.
# Under compose, add --config=/etc/otel-train/tls.yaml and the variables to compose.cluster.yml,
# and mount the certificate and the key so that UID 10001 can read them.

receivers:
  otlp:
    protocols:
      grpc:
        tls: &tls
          cert_file: ${env:COLLECTOR_CERT_FILE}
          key_file: ${env:COLLECTOR_KEY_FILE}
      http:
        tls: *tls
