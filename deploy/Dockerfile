# One image for Ray's head and workers, with or without a GPU: torch brings its own CUDA libraries.
#
#     docker build -f deploy/Dockerfile -t my-images/skinray:0.1.0 .
FROM python:3.11-slim-bookworm

# Ray's launcher needs rsync and ssh, and KubeRay's probes wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 ray

WORKDIR /home/ray
COPY pyproject.toml README.md LICENSE /src/
COPY skinray /src/skinray
# Ray's autoscaler needs boto3 on AWS.
RUN pip install --no-cache-dir /src boto3
COPY jobs jobs

USER 1000
# Without this file, Ray's head asks three cloud metadata services where it is. The launcher writes its own over it.
RUN echo '{}' >ray_bootstrap_config.yaml
ENV RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/ \
    HF_HUB_DISABLE_TELEMETRY=1 DO_NOT_TRACK=1 RAY_DATA_DISABLE_PROGRESS_BARS=1 \
    MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=4294967296 MALLOC_ARENA_MAX=1
CMD ["skinray", "--help"]
