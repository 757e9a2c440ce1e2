# For compose.yaml.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: outbox-shipper
    static_configs:
      - targets: ["shipper:9745"]
