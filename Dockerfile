# docs/kubernetes.md says how to build and run this image.

FROM debian:bookworm-slim AS base
# Triton compiles its launchers at run time, with a C compiler and Python's headers.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates gcc libc6-dev python3 python3-dev \
    && rm -rf /var/lib/apt/lists/*

FROM base AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-venv \
    && python3 -m venv /opt/doraserve
ENV PATH=/opt/doraserve/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /src
COPY constraints.txt ./
# Empty, pip's usual index gives the CUDA build. For a CPU image, name PyTorch's index of CPU wheels.
ARG TORCH_INDEX=""
RUN if [ -n "$TORCH_INDEX" ]; then \
        pip install --constraint constraints.txt --no-deps --index-url "$TORCH_INDEX" torch; \
    fi \
    && pip install --constraint constraints.txt torch
COPY pyproject.toml README.md ./
COPY adapters adapters
COPY server server
RUN pip install --constraint constraints.txt ".[s3,quantization]"

FROM base
# Group 0 may write too, for platforms that choose the user themselves.
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /cache doraserve \
    && install -d -o 10001 -g 0 -m 0770 /cache /data /models \
    && install -d /adapters
COPY --from=build /opt/doraserve /opt/doraserve
ENV PATH=/opt/doraserve/bin:$PATH \
    DORASERVE_HOST=0.0.0.0 \
    DORASERVE_SOURCE_ROOT=/adapters
# All that is written goes to one of the four volumes, so the root may be read-only.
ENV HOME=/cache \
    HF_HOME=/models \
    NUMBA_CACHE_DIR=/cache/numba \
    TORCHINDUCTOR_CACHE_DIR=/cache/inductor \
    TRITON_CACHE_DIR=/cache/triton \
    TMPDIR=/tmp \
    XDG_CACHE_HOME=/cache \
    XDG_CONFIG_HOME=/cache/config \
    XDG_DATA_HOME=/data \
    XDG_STATE_HOME=/tmp/state
VOLUME ["/cache", "/data", "/models", "/tmp"]
# Some clusters mount the driver in /usr/local/nvidia and leave it out of the linker's cache.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
WORKDIR /adapters
EXPOSE 8000
ENTRYPOINT ["doraserve"]
CMD ["serve"]
