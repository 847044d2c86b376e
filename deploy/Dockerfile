# From the checkout's root: docker build -f deploy/Dockerfile -t ebpf-agent .
# BASE is any image of Debian 12 or later, or Ubuntu 24.04 or later.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS runtime
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates libbpf1 python3 \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/*

FROM runtime AS build
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends python3-pip python3-venv
# For a private package index.
ARG PIP_INDEX_URL
ARG PIP_CERT
COPY . /source
RUN --mount=type=cache,target=/root/.cache/pip \
    python3 -m venv --without-pip /opt/ebpf-agent \
    && pip --python /opt/ebpf-agent/bin/python install /source

FROM runtime
COPY --from=build /opt/ebpf-agent /opt/ebpf-agent
ENV PATH=/opt/ebpf-agent/bin:/usr/sbin:/usr/bin:/sbin:/bin LANG=C.UTF-8
ENTRYPOINT ["ebpf-agent"]
CMD ["daemon"]
