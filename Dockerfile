# Targets: control (operator, gateway and inspect; no torch), cpu and cuda (workers). `make images` builds them.
# The base may be any Debian or Ubuntu image whose python3 is 3.11 or later and has the venv module.
ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS base
COPY images/apt-install.sh /usr/local/bin/apt-install
# Slim images ship the standard library without bytecode, and a pod cannot write any.
RUN python3 -m compileall -q -x '/tests?/|site-packages|lib2to3' "$(python3 -c 'import os; print(os.path.dirname(os.__file__))')" \
    && python3 -m venv /opt/venv \
    && useradd --uid 65532 --user-group --no-create-home --home-dir /tmp quantserve
# Every cache hangs off HOME, so /tmp is all that must be writable, under any user id.
ENV PATH=/opt/venv/bin:$PATH HOME=/tmp USER=quantserve PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1
LABEL org.opencontainers.image.title=quantserve org.opencontainers.image.licenses=Apache-2.0
EXPOSE 8000 8001
ENTRYPOINT ["quantserve"]
CMD ["--help"]

FROM base AS wheel
RUN apt-install --compiler
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source

# Dependencies are installed apart from the source, so that an edit does not download them again.
FROM base AS control-dependencies
COPY pyproject.toml constraints.txt images/requirements.py /usr/share/quantserve/
WORKDIR /usr/share/quantserve
RUN python requirements.py --without torch triton ray gguf > control.txt \
    && python requirements.py > worker.txt \
    && pip install --constraint constraints.txt --requirement control.txt

FROM control-dependencies AS control
COPY --from=wheel /wheel .
RUN pip install --no-deps ./*.whl
WORKDIR /tmp
USER 65532:65532

FROM control-dependencies AS cpu
# Ray starts its workers through bash. An index with torch's CPU build saves the gigabytes of the CUDA libraries.
ARG TORCH_CPU_INDEX
# Or `--device auto` would refuse to start on a machine that has a GPU.
ENV CUDA_VISIBLE_DEVICES=""
RUN apt-install bash \
    && pip install --constraint constraints.txt --requirement worker.txt ${TORCH_CPU_INDEX:+--extra-index-url $TORCH_CPU_INDEX}
COPY --from=wheel /wheel .
RUN pip install --no-deps ./*.whl
WORKDIR /tmp
USER 65532:65532

FROM control-dependencies AS cuda
# Triton compiles its launchers at run time. NCCL loads the verbs libraries where there is RDMA.
# torch's wheels carry CUDA itself, and the node supplies the driver.
# The default build is for CUDA 13 and needs driver 580. An index with a CUDA 12 build serves drivers from 525.
ARG TORCH_CUDA_INDEX
RUN apt-install --compiler bash libibverbs1 ibverbs-providers \
    && pip install --constraint constraints.txt --requirement worker.txt ${TORCH_CUDA_INDEX:+--extra-index-url $TORCH_CUDA_INDEX} \
    && python -c 'import torch, triton; assert torch.version.cuda, "pip chose a CPU build of torch"' \
    && { [ -z "$TORCH_CUDA_INDEX" ] || pip show torch | grep -q '^Version: .*+cu' \
         || { echo "TORCH_CUDA_INDEX has no CUDA build of the pinned torch." >&2; exit 1; }; }
COPY --from=wheel /wheel .
RUN pip install --no-deps ./*.whl
ENV TRITON_CACHE_DIR=/tmp/triton NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
WORKDIR /tmp
USER 65532:65532
