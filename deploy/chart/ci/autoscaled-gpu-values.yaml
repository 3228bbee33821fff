# Workers with a GPU each, as many as the queue needs, on images and a model in object storage.
models: [s3://models/pets/pets.toml]
allowedUrls: [s3://datasets/pets/, s3://datasets/birds/]
database:
  existingSecret: postgres
server:
  replicas: 2
workers:
  gpu: true
  autoscaling:
    enabled: true
envFrom:
  - secretRef: {name: object-storage}
