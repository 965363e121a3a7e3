global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - ../prometheus/alerts.yml

scrape_configs:
  - job_name: pgdeadline # The alerts look for this name.
    static_configs:
      - targets: [pgdeadline:9433]
