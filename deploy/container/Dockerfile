# From the repository's root:
#   docker build -f deploy/container/Dockerfile --target cpu -t shunter:0.1.0-cpu .
# The targets are cpu, vulkan (which adds Mesa's drivers) and cuda.
ARG BASE=debian:12-slim

FROM ${BASE} AS toolchain
WORKDIR /src
COPY requirements/apt.txt requirements/apt-package.txt requirements/run.txt requirements/
# Less what only tests need.
RUN apt-get update -qq && \
    grep -hEv '^#|^mesa-|^vulkan-validation|^libg(test|mock)' requirements/apt*.txt | \
      DEBIAN_FRONTEND=noninteractive xargs apt-get install -y -qq --no-install-recommends && \
    python3 -m venv /opt/pip && \
    /opt/pip/bin/pip install --no-cache-dir --no-deps --target /opt/wheels -c requirements/run.txt onnxruntime

FROM toolchain AS cpu-build
COPY . .
RUN deploy/container/compile.sh

FROM toolchain AS cuda-build
COPY requirements/cuda.txt requirements/onnxruntime-gpu.txt requirements/
# ONNX Runtime's CUDA provider links cuFFT and cuRAND too.
RUN /opt/pip/bin/pip install --no-cache-dir --no-deps --target /opt/cuda \
      -r requirements/cuda.txt -r requirements/onnxruntime-gpu.txt \
      'nvidia-cufft==12.0.*' 'nvidia-curand==10.4.*' 'nvidia-nvjitlink==13.0.*' && \
    rm -f /opt/cuda/onnxruntime/capi/*pybind11* /opt/cuda/nvidia/cu13/lib/*.a /opt/cuda/nvidia/cu13/lib/*.alt.so* && \
    mkdir /opt/cuda/licenses && \
    cp -r /opt/cuda/*.dist-info /opt/cuda/licenses
COPY . .
RUN deploy/container/compile.sh "/opt/cuda/nvidia/cu13/include;/opt/cuda/nvidia/cudnn/include"

FROM ${BASE} AS runtime
RUN useradd --uid 65532 --user-group --home-dir /var/lib/shunter --shell /usr/sbin/nologin --no-log-init shunter && \
    install -d -o shunter -g shunter /var/lib/shunter /run/shunter && \
    install -d /models
COPY deploy/container/install.sh /usr/local/sbin/install-packages
COPY deploy/container/shunter.toml /etc/shunter/container.toml
ENV SHUNTER_ADDRESS=unix:/run/shunter/socket
EXPOSE 8000 8001
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m \
  CMD curl --noproxy '*' -fso /dev/null http://127.0.0.1:8000/readyz \
    || curl --noproxy '*' -fsko /dev/null https://127.0.0.1:8000/readyz
ENTRYPOINT ["shunterd", "--config", "/etc/shunter/container.toml"]

FROM runtime AS cuda
# Without the checksum, some builders keep the next layer when the package has changed.
COPY --from=cuda-build /out/checksum /usr/share/doc/shunter/
RUN --mount=type=bind,from=cuda-build,source=/out,target=/mnt install-packages /mnt/*.deb curl libvulkan1 libegl1 libxext6
COPY --from=cuda-build /opt/cuda/nvidia/cu13/lib /usr/lib/shunter/cuda
COPY --from=cuda-build /opt/cuda/nvidia/cudnn/lib /usr/lib/shunter/cuda
COPY --from=cuda-build /opt/cuda/onnxruntime/capi /usr/lib/shunter/onnxruntime-gpu
COPY --from=cuda-build /opt/cuda/licenses /usr/share/doc/shunter/cuda
# LD_LIBRARY_PATH is where some clusters mount the driver.
ENV SHUNTER_CUDA_LIBRARY_PATH=/usr/lib/shunter/cuda SHUNTER_ONNXRUNTIME=/usr/lib/shunter/onnxruntime-gpu \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility,graphics
VOLUME /var/lib/shunter /run/shunter
USER 65532:65532

FROM runtime AS cpu
COPY --from=cpu-build /out/checksum /usr/share/doc/shunter/
RUN --mount=type=bind,from=cpu-build,source=/out,target=/mnt install-packages /mnt/*.deb curl libvulkan1
VOLUME /var/lib/shunter /run/shunter
USER 65532:65532

FROM cpu AS vulkan
USER 0
RUN install-packages mesa-vulkan-drivers
USER 65532:65532
