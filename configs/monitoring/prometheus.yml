global:
  scrape_interval: 10s
  evaluation_interval: 30s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: slotwise
    # A line for each replica. `slotwise` is the server's name in compose.yaml.
    static_configs:
      - targets:
          - slotwise:8080
    # For a server with --api-key:
    # authorization:
    #   credentials_file: /path/to/a/file/with/one/key
