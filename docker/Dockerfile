# For GPUs. From the repository's root: docker build --file docker/Dockerfile --tag ptune .
ARG BASE=nvcr.io/nvidia/pytorch:26.03-py3
FROM ${BASE}
COPY . /opt/megatron-ptune
# The base may force TF32, which would make float32 runs and Muon's updates much coarser.
ENV TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=0
# The base's own torch is pinned, since its Transformer Engine and Apex were built against it.
RUN python -c "import importlib.metadata as m; print('torch==' + m.version('torch'))" > /tmp/pins.txt \
    && grep megatron-core /opt/megatron-ptune/constraints.txt >> /tmp/pins.txt \
    && pip install --no-cache-dir --constraint /tmp/pins.txt '/opt/megatron-ptune[parquet,serve]'
CMD ["ptune", "--help"]
