# One job on a scheduler and workers with mutual TLS. No port is published. See docs/clusters.md.
name: daskgraphtex

x-node: &node
  image: daskgraphtex
  pull_policy: never
  user: "${RUN_AS:-1000:1000}"
  environment:
    DASK_CONFIG: /certificates/dask.yaml
  volumes:
    - ./certificates:/certificates:ro
    - ${DATA:-./data}:/data

services:
  scheduler:
    <<: *node
    pull_policy: build
    build: # for all three, since builds of one tag at once can fail
      context: ..
      dockerfile: deploy/Dockerfile
    command: dask scheduler --protocol tls --port 8786 --no-dashboard --dashboard-address 127.0.0.1:0
  worker:
    <<: *node
    command: dask worker tls://scheduler:8786 --nthreads 1 --memory-limit ${MEMORY:-3GiB} --no-dashboard --dashboard-address 127.0.0.1:0
    depends_on: [scheduler]
    deploy:
      replicas: ${WORKERS:-4}
  client:
    <<: *node
    command: daskgraphtex run /data/${JOB:-job.toml} --scheduler tls://scheduler:8786 --wait 120
    depends_on: [worker]
