# From the checkout's root: docker build -f deploy/Dockerfile -t ebpf-agent .
# BASE is any image of Debian or Ubuntu whose python3 is 3.15 or later, with pip.
ARG BASE=python:3.15-slim

FROM ${BASE} AS runtime
# The base may lack bytecode, which a pod with a read-only root would compile for every command.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates libbpf1 \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/* \
    && python3 -m compileall -q -x '/(test|site-packages)/' \
        "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"

FROM runtime AS build
# For a private package index.
ARG PIP_INDEX_URL
ARG PIP_CERT
COPY . /source
RUN --mount=type=cache,target=/root/.cache/pip \
    python3 -m venv --without-pip /opt/ebpf-agent \
    && python3 -m pip --python /opt/ebpf-agent/bin/python install /source

FROM runtime
COPY --from=build /opt/ebpf-agent /opt/ebpf-agent
ENV PATH=/opt/ebpf-agent/bin:/usr/sbin:/usr/bin:/sbin:/bin LANG=C.UTF-8
ENTRYPOINT ["ebpf-agent"]
CMD ["daemon"]
