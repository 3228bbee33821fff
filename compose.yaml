# `docker compose up` runs the service alone, on SQLite. Settings go in a file .env beside this one.
# With COMPOSE_PROFILES=workers in it, the same command adds Postgres and workers, and moves the
# server to that database. See docs/running.md.
name: gradsight

x-service: &service
  restart: unless-stopped
  logging:
    driver: local # It rotates, which Docker's default does not.

x-gradsight: &gradsight
  <<: *service
  build:
    context: .
    args: [BAKE_MODEL, BASE_IMAGE, EXTRAS, PIP_INDEX_URL, TORCH, TORCH_INDEX_URL]
  env_file:
    - path: .env
      required: false
  environment:
    # One value for the server and the workers, so that they cannot differ. `--profile workers` does
    # not set COMPOSE_PROFILES; the workers then have no database, say so and exit.
    GRADSIGHT_DATABASE_URL: ${GRADSIGHT_DATABASE_URL:-${COMPOSE_PROFILES:+postgresql://gradsight@/gradsight?host=/run/postgresql}}
    # The server and the workers divide the machine's cores and GPUs between them.
    GRADSIGHT_LOCAL_WORKERS: ${COMPOSE_PROFILES:+${WORKERS:-2}}
    # The ports and volumes depend on these, whatever .env says.
    GRADSIGHT_HOST: 0.0.0.0
    GRADSIGHT_PORT: 8000
    GRADSIGHT_DATA_DIR: /data
    GRADSIGHT_CACHE_DIR: /cache/gradsight
  volumes:
    - data:/data
    - cache:/cache
    - postgres-socket:/run/postgresql
  # As process 1, Python would ignore SIGTERM until its models are loaded.
  init: true
  # Requests get 20 s to finish, and then evaluations get 15 s to store their rows.
  stop_grace_period: 45s
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  server:
    <<: *gradsight
    command: [serve]
    ports:
      - ${GRADSIGHT_HOST:-127.0.0.1}:${GRADSIGHT_PORT:-8000}:8000
    depends_on:
      postgres:
        condition: service_healthy
        required: false

  worker:
    <<: *gradsight
    profiles: [workers]
    command: [worker]
    scale: ${WORKERS:-2}
    healthcheck:
      disable: true # A worker has no port. It exits when it cannot go on, and is restarted.
    depends_on:
      postgres:
        condition: service_healthy
      server:
        condition: service_healthy # By then, the models and their plans are in the cache.

  # It has no network and so needs no password: the only way in is the socket in its volume.
  postgres:
    <<: *service
    profiles: [workers]
    image: postgres:17-bookworm
    network_mode: none
    environment:
      POSTGRES_USER: gradsight
      POSTGRES_HOST_AUTH_METHOD: trust
    volumes:
      - postgres:/var/lib/postgresql/data
      - postgres-socket:/run/postgresql
    healthcheck:
      # Over loopback, because the temporary server of a first start answers on the socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=gradsight]
      interval: 5s
      start_period: 1m

volumes:
  data:
  cache:
  postgres:
  postgres-socket:
