# UNBUILT: this file has never been built or run. From the repository's root:
#
#   docker build -f docker/gpu.Dockerfile -t seqdraft:gpu .
#   docker run --gpus all --init --restart on-failure -p 127.0.0.1:8000:8000 -v seqdraft:/home/seqdraft \
#       -e SEQDRAFT_API_KEY seqdraft:gpu google-t5/t5-small
#
# A container listens on every interface, so it refuses to start without a key, or --allow-no-key after the model.
FROM python:3.11-slim

# The extras bring the CUDA libraries, and the NVIDIA Container Toolkit mounts the driver.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

ARG EXTRAS=serve,audio,cuda
RUN --mount=type=bind,target=/source pip install --no-cache-dir "/source[${EXTRAS}]"

# The home folder holds downloaded checkpoints and exported bundles. A volume there keeps them between runs.
RUN useradd --create-home seqdraft
USER seqdraft
WORKDIR /home/seqdraft

EXPOSE 8000
HEALTHCHECK --start-period=10m CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["seqdraft", "serve", "--host", "0.0.0.0", "--device", "cuda"]
