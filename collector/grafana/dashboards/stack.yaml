apiVersion: 1
providers:
  - name: otel_train
    type: file
    options:
      path: /etc/grafana/dashboards
