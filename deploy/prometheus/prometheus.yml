global:
  scrape_interval: 10s
  evaluation_interval: 30s

rule_files: [alerts.yml]

scrape_configs:
  # Ray's head lists the nodes. On Kubernetes its address is skinray-head-svc:8265.
  - job_name: ray
    http_sd_configs:
      - url: http://127.0.0.1:8265/api/prometheus/sd
        refresh_interval: 10s
        authorization: &token
          # Prometheus 2.42 has no default for the type here, and needs an absolute path.
          type: Bearer
          credentials_file: /etc/prometheus/ray-token  # a copy of Ray's token
    authorization: *token

  # `skinray score --pushgateway` pushes each run's metrics here.
  - job_name: pushgateway
    honor_labels: true
    static_configs:
      - targets: [127.0.0.1:9091]

# Add your Alertmanager under `alerting`, or no alert is delivered.
