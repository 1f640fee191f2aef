# Scrapes `fabtrace watch` on this host, and every rank whose FABTRACE_DIR is the folder `fabtrace`
# beside this file's folder, which is the default for a job started in the checkout:
#
#     prometheus --config.file dashboards/prometheus.yml --web.listen-address 127.0.0.1:9090
#
# For another FABTRACE_DIR or FABTRACE_PROMETHEUS_TARGET_DIR, change the pattern under `files`.

global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - rules.yml

scrape_configs:
  - job_name: fabtrace
    file_sd_configs:
      - files:
          - ../fabtrace/*.target.json
        # Shared file systems send no notice of new files, and the folder may not exist yet.
        refresh_interval: 5s

  - job_name: fabtrace-watch
    static_configs:
      - targets: ["127.0.0.1:9471"]
