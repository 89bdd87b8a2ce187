# docker build --target cpu|cuda|vulkan -t slotwise .

# Debian or Ubuntu, with g++-14 and Python 3.11 or later.
ARG BASE=ubuntu:24.04
ARG MICROMAMBA_IMAGE=mambaorg/micromamba:2
# 13.0 compiles for Blackwell. Keep off 13.2, which has miscompiled quantised kernels.
ARG CUDA_IMAGE=nvidia/cuda:13.0.1-devel-ubuntu24.04

FROM ${BASE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends \
    ca-certificates g++-14 make python3-venv
# One CPU backend is compiled for each instruction set, and the best is picked at start-up.
ENV CC=gcc-14 CXX=g++-14 \
    CMAKE_ARGS="-DGGML_NATIVE=OFF -DGGML_BACKEND_DL=ON -DGGML_CPU_ALL_VARIANTS=ON \
    -DCMAKE_INSTALL_BINDIR=llama_cpp/lib -DGGML_CUDA_NCCL=OFF"
WORKDIR /source
COPY . .

FROM build AS build-cpu
RUN --mount=type=cache,target=/root/.cache BACKEND=cpu scripts/install.sh /opt/slotwise

FROM ${CUDA_IMAGE} AS toolkit

FROM build AS build-cuda
COPY --from=toolkit /usr/local/cuda/ /usr/local/cuda/
# Such as 89 or 86,120. Without it, all from Turing to Blackwell are compiled.
ARG CUDA_ARCHITECTURES
# How many compilers run at once; by default, about one for each core.
ARG CMAKE_BUILD_PARALLEL_LEVEL
RUN --mount=type=cache,target=/root/.cache \
    BACKEND=cuda CUDAHOSTCXX=g++-14 scripts/install.sh /opt/slotwise

FROM ${MICROMAMBA_IMAGE} AS micromamba

FROM build AS build-vulkan
# Ubuntu's own glslc is too old for several of the cooperative-matrix shaders.
COPY --from=micromamba /bin/micromamba /usr/local/bin/
ENV VULKAN_SDK=/opt/vulkan
RUN micromamba create -y -p $VULKAN_SDK -c conda-forge \
    shaderc=2025.3 libvulkan-headers libvulkan-loader spirv-headers
RUN --mount=type=cache,target=/root/.cache BACKEND=vulkan scripts/install.sh /opt/slotwise

FROM ${BASE} AS runtime
RUN apt-get update && apt-get install -y --no-install-recommends \
    ca-certificates curl libgomp1 python3 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home slotwise \
    && install -d -o slotwise /models /cache
ENV PATH=/opt/slotwise/bin:$PATH HF_HOME=/models XDG_CACHE_HOME=/cache \
    LLAMA_ARG_HOST=0.0.0.0 LLAMA_ARG_PORT=8080
VOLUME /models /cache
EXPOSE 8080
# The first start downloads a model.
HEALTHCHECK --start-period=30m CMD curl -fsS "http://127.0.0.1:$LLAMA_ARG_PORT/health" || exit 1
ENTRYPOINT ["slotwise"]

FROM runtime AS cuda
COPY --from=toolkit /usr/local/cuda/lib64/libcudart.so.13 /usr/local/cuda/lib64/libcublas.so.13 \
    /usr/local/cuda/lib64/libcublasLt.so.13 /usr/local/lib/
RUN ldconfig
# The driver compiles kernels for a card that has none in the image, and keeps them in its cache.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility CUDA_CACHE_PATH=/cache/nv
COPY --from=build-cuda /opt/slotwise /opt/slotwise
USER slotwise

FROM runtime AS vulkan
RUN apt-get update && apt-get install -y --no-install-recommends \
    libegl1 libvulkan1 libxext6 mesa-vulkan-drivers \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build-vulkan /opt/slotwise /opt/slotwise
USER slotwise

# The last stage is the default.
FROM runtime AS cpu
COPY --from=build-cpu /opt/slotwise /opt/slotwise
USER slotwise
