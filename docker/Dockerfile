# The targets are xpu (the default) and cpu. From the repository's root:
#   docker build -f docker/Dockerfile --target xpu -t vllm-arc:xpu .
# After `make setup`, --build-context kernels=vllm_arc/_kernels saves compiling them again.
# tally global ignore=max-lines;reason=one file holds the stages of two images

# Intel builds its driver packages for this release.
ARG BASE_IMAGE=ubuntu:24.04

FROM ${BASE_IMAGE} AS base
RUN --mount=type=bind,source=docker/install-system,target=/install-system \
    /install-system python3 ca-certificates

FROM base AS builder
RUN --mount=type=bind,source=docker/install-system,target=/install-system \
    /install-system curl g++ python3-dev python3-venv
# The final image's user cannot write bytecode, and would compile it again at every start.
ENV UV_COMPILE_BYTECODE=1 UV_LINK_MODE=copy
WORKDIR /src

FROM builder AS driver
COPY docker/fetch-driver docker/driver.sha256 docker/
RUN docker/fetch-driver docker/driver.sha256 /driver

FROM builder AS compiler
COPY pyproject.toml ./
COPY csrc csrc
COPY tools tools
# The tools import the table of released names.
COPY vllm_arc/__init__.py vllm_arc/
COPY vllm_arc/aliases vllm_arc/aliases
COPY docker/build-kernels docker/
RUN --mount=type=cache,id=vllm-arc-compiler,target=/root/.cache,sharing=locked \
    docker/build-kernels /kernels

FROM scratch AS kernels
COPY --from=compiler /kernels /

FROM builder AS wheel
COPY CMakeLists.txt LICENSE README.md pyproject.toml ./
COPY csrc csrc
COPY tools tools
COPY vllm_arc vllm_arc
COPY docker/build-wheel docker/
COPY --from=kernels / /kernels
RUN --mount=type=cache,id=vllm-arc-compiler,target=/root/.cache,sharing=locked \
    docker/build-wheel /wheel --config-settings=cmake.define.PREBUILT_KERNELS=/kernels

FROM wheel AS packages-cpu
# An empty value takes PyPI's torch, which brings 3 GB of CUDA libraries.
ARG TORCH_BACKEND=cpu
RUN --mount=type=cache,id=vllm-arc-packages,target=/root/.cache/uv \
    env ${TORCH_BACKEND:+UV_TORCH_BACKEND="$TORCH_BACKEND"} \
    tools/install-package /opt/venv cpu "$(echo /wheel/*.whl)[cpu]"

FROM wheel AS packages-xpu
RUN --mount=type=cache,id=vllm-arc-packages,target=/root/.cache/uv \
    tools/install-package /opt/venv xpu /wheel/*.whl

FROM base AS server
# A new volume takes the owner of the directory that it covers.
RUN useradd --uid 10001 --user-group --create-home vllm \
    && install -d -o vllm -g vllm /home/vllm/.cache /home/vllm/.cache/huggingface
COPY --chmod=755 docker/entrypoint docker/healthcheck.py /usr/local/bin/
# Intel's packages put the SYCL runtime into /opt/venv/lib.
ENV PATH=/opt/venv/bin:$PATH \
    LD_LIBRARY_PATH=/opt/venv/lib \
    VLLM_HOST_IP=127.0.0.1 \
    VLLM_NO_USAGE_STATS=1
WORKDIR /home/vllm
EXPOSE 8000
HEALTHCHECK --interval=30s --timeout=70s --start-period=30m --retries=3 CMD ["healthcheck.py"]
ENTRYPOINT ["entrypoint"]

FROM server AS cpu
COPY --from=packages-cpu /opt/venv /opt/venv
ENV VLLM_ARC_DEVICE=cpu
USER 10001

FROM server AS server-with-driver
# oneCCL's transport needs libatomic.
RUN --mount=type=bind,source=docker/install-system,target=/install-system \
    --mount=type=bind,from=driver,source=/driver,target=/driver \
    /install-system /driver/*.deb libatomic1

FROM server-with-driver AS xpu
COPY --from=packages-xpu /opt/venv /opt/venv
ENV VLLM_ARC_DEVICE=xpu
USER 10001
