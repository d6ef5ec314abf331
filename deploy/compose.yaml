# The daemon, the twin as its factory, Prometheus and Grafana. See docs/deploy.md.
name: airtakt

x-confined: &confined
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: local}  # It rotates; the default driver does not.

x-airtakt: &airtakt
  <<: *confined
  build: {context: .., dockerfile: deploy/Dockerfile}
  init: true

services:
  daemon:
    <<: *airtakt
    command: [serve]
    networks: [inside]
    environment:
      # Open to the other containers: `inside` has no route out, and no port is published.
      AIRTAKT__METRICS__LISTEN: 0.0.0.0:9551
      AIRTAKT__METRICS__OPEN_TO_NETWORK: "true"
    volumes: ["state:/var/lib/airtakt"]
    healthcheck:
      test: [CMD, airtakt, status]
      interval: 10s
      start_period: 20s

  twin:
    <<: *airtakt
    command: [feed, "${AIRTAKT_SCENARIO:-paper}", --to, "127.0.0.1:50551", --speed, "1"]
    # It adds devices, which needs the admin token. Without TLS, a token is sent only on loopback.
    network_mode: service:daemon
    environment:
      AIRTAKT_TOKEN_FILE: /var/lib/airtakt/admin.token
    volumes: ["kernels:/var/cache/airtakt", "state:/var/lib/airtakt:ro"]
    depends_on:
      daemon: {condition: service_healthy, restart: true}

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    networks: [inside]
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.size=2GB
    volumes: ["./prometheus:/etc/prometheus:ro", "metrics:/prometheus"]

  grafana:
    <<: *confined
    image: grafana/grafana:12.3.1
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose one and put it in deploy/.env}
    networks: [inside, browser]
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    volumes:
      - ./grafana/grafana.ini:/etc/grafana/grafana.ini:ro
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana

networks:
  inside: {internal: true}
  browser: {}

volumes:
  state: {}
  kernels: {}
  metrics: {}
  grafana: {}
