# From the repository's root: docker build -f docker/Dockerfile -t rlmech .
# DeepSpeed compiles its kernels on first use, so this is the image with nvcc, at the CUDA version of the pinned torch.
FROM nvidia/cuda:13.2.1-devel-ubuntu24.04

# Ubuntu's own Python is too old. This one needs the libraries below, and a glibc no newer than Ubuntu's.
COPY --from=python:3.14-slim-bookworm /usr/local /usr/local

# Ubuntu's archive drops a package's old versions, so pinning them would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends build-essential ca-certificates \
        libffi8 libreadline8t64 libsqlite3-0 \
    && ldconfig \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 10001 rlmech \
    && install --directory --owner rlmech /opt/rlmech \
    && install --directory --owner rlmech --mode 1777 /work

USER 10001
COPY --chown=rlmech . /opt/rlmech
ARG EXTRAS=deepspeed,wandb
RUN PIP_NO_CACHE_DIR=1 /opt/rlmech/scripts/setup.sh "$EXTRAS"

# Runs, downloads and compiled kernels all go to the mounted folder, whichever user runs the container.
ENV PATH=/opt/rlmech/.venv/bin:$PATH HOME=/work USER=rlmech
WORKDIR /work
CMD ["rlmech", "--help"]
