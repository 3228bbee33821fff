# Two workers on Postgres. deploy/check_chart.py installs this, and runs its commands.
database:
  existingSecret: postgres
workers:
  replicas: 2
settings:
  PRECISION: exact
  MAX_IMAGE_BYTES: 32000000
  CHUNK_SECONDS: 0.3
