"""`prompts.ptune`: the result of a run, as one small tar."""

import io
import json
import tarfile
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from torch import Tensor

from megatron_ptune.config.loading import to_yaml
from megatron_ptune.config.schema import Config
from megatron_ptune.storage.atomic import replacing


def write_archive(path: Path, config: Config, prompts: Mapping[str, Tensor]) -> None:
    members = {
        "manifest.json": json.dumps({"tasks": list(prompts)}).encode(),
        "config.yaml": to_yaml(config).encode(),
        "prompts.safetensors": safetensors.torch.save(
            {f"{task}/embeddings": vectors.cpu() for task, vectors in prompts.items()}
        ),
    }
    with replacing(path) as file, tarfile.open(fileobj=file, mode="w") as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
