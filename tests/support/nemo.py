"""NeMo's own archives, and variants of them."""

import json
import tarfile
from pathlib import Path

import torch
import yaml
from safetensors import safe_open

FIXTURES = Path(__file__).parents[1] / "fixtures/nemo"


def expected(name, folder=FIXTURES):
    """NeMo's tensors, and the metadata beside them."""
    with safe_open(folder / f"{name}.expected.safetensors", "pt") as file:
        keys = file.keys()
        tensors = {key: file.get_tensor(key) for key in keys}
        return tensors | {key: json.loads(value) for key, value in file.metadata().items()}


class Unpacked:
    """A fixture as a folder, to change: `config`, and `shards` by their folders' names."""

    def __init__(self, name, folder):
        self.folder = folder
        with tarfile.open(FIXTURES / f"{name}.nemo") as tar:
            tar.extractall(folder, filter="data")
        self.config = yaml.safe_load((folder / "model_config.yaml").read_text())
        self.shards = {}
        for path in sorted(folder.rglob("model_weights.ckpt")):
            self.shards[str(path.parent.relative_to(folder))] = torch.load(path, weights_only=True)
            path.unlink()

    def save(self):
        (self.folder / "model_config.yaml").write_text(yaml.safe_dump(self.config))
        for name, state in self.shards.items():
            (self.folder / name).mkdir(exist_ok=True)
            torch.save(state, self.folder / name / "model_weights.ckpt")
        return self.folder

    def pack(self, mode="w"):
        with tarfile.open(path := self.save().with_suffix(".nemo"), mode) as tar:
            tar.add(self.folder, ".")
        return path
