global:
  # Half of the ranks' export interval, so that no export is overwritten before it is scraped.
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: collector
    # Keep the ranks' own job (the run's name) and instance.
    honor_labels: true
    # Prometheus expands no variables here, so the native stack swaps this file for its own.
    file_sd_configs:
      - files: [targets.yml]
