# Give this after compose.yaml, for NVIDIA's GPUs. It needs NVIDIA's Container Toolkit.
services:
  shunter:
    image: shunter:0.1.0-cuda
    build: {target: cuda}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu, compute, utility, graphics]}
