#!/bin/sh
# compile.sh [CUDA_HEADER_FOLDERS]: the Dockerfile's build, which leaves a .deb in /out.
set -eu
cmake -S . -B build/release -G Ninja --log-level=WARNING -DSHUNTER_TESTS=OFF \
  -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 -DSHUNTER_CUDA_INCLUDE_DIRS="${1:-}"
ninja -C build/release -j "$(nproc)" programs
deploy/debian/build.sh build/release /opt/wheels/onnxruntime/capi /out
sha256sum /out/*.deb >/out/checksum
rm -r build
