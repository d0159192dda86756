# prometheus --config.file=deploy/prometheus.yml --web.listen-address=127.0.0.1:9090
global:
  scrape_interval: 15s

rule_files: [monitoring/alerts.yml]

scrape_configs:
  - job_name: baton
    static_configs:
      # The admin listener of each replica. Do not scrape through a load balancer.
      - targets: ["127.0.0.1:8801"]
