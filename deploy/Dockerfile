# From the project's root: docker build -f deploy/Dockerfile -t daskgraphtex .
FROM python:3.15-slim
ARG EXTRAS=s3,parquet,heic
COPY pyproject.toml README.md LICENSE /src/
COPY daskgraphtex /src/daskgraphtex
RUN pip install --no-cache-dir "/src[${EXTRAS}]" && rm -r /src && useradd --create-home --uid 1000 texture
# Any user id can write these, since Compose runs the image as the owner of the mounted files.
ENV NUMBA_CACHE_DIR=/tmp/numba MPLCONFIGDIR=/tmp/matplotlib HF_HOME=/tmp/huggingface PYTHONUNBUFFERED=1
USER 1000
WORKDIR /data
CMD ["daskgraphtex", "--help"]
