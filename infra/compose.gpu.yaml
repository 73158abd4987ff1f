# Puts the Ray worker on this machine's NVIDIA GPUs. Give it after compose.yaml.
services:
  ray-worker:
    image: unhaze:cuda
    build: {context: .., dockerfile: infra/Dockerfile, target: cuda}
    deploy:
      replicas: 1
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
