# For GPUs. From the repository's root: docker build --file docker/Dockerfile --tag ptune .
ARG BASE=nvcr.io/nvidia/pytorch:26.03-py3
FROM ${BASE}
COPY . /opt/megatron-ptune
# The base's own torch is pinned, since its Transformer Engine and Apex were built against it.
RUN python -c "import importlib.metadata as m; print('torch==' + m.version('torch'))" > /tmp/torch.txt \
    && pip install --no-cache-dir --constraint /tmp/torch.txt '/opt/megatron-ptune[parquet]'
CMD ["ptune", "--help"]
