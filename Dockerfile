FROM python:3.11-slim-bookworm

RUN apt-get update && apt-get install -y --no-install-recommends make

WORKDIR /opt/lowerdeck
COPY . .
# `make install` only warns if apt can't install the engines, but an image must have them.
RUN PIP_NO_CACHE_DIR=1 make install && command -v qemu-hexagon && rm -rf /var/lib/apt/lists/*

RUN useradd --system --create-home --uid 10001 lowerdeck && install -d -o lowerdeck /data
USER lowerdeck
# The compilers' cache is on the volume, or each new container would build zig's runtime again for each key.
ENV PATH=/opt/lowerdeck/.venv/bin:$PATH LOWERDECK_DATA_DIR=/data XDG_CACHE_HOME=/data/cache
VOLUME /data
EXPOSE 8000

HEALTHCHECK --interval=15s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/healthz', timeout=4)"]

ENTRYPOINT ["lowerdeck"]
CMD ["serve", "--host", "0.0.0.0", "--require-keys"]
