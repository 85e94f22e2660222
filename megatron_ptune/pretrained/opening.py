"""The one place that tells the kinds of checkpoint apart."""

from megatron_ptune.pretrained.hugging_face import HuggingFaceModel
from megatron_ptune.pretrained.model_folder import ModelFolder
from megatron_ptune.pretrained.nemo.nemo_file import NemoArchive, is_nemo
from megatron_ptune.pretrained.nemo.nemo_model import NemoModel
from megatron_ptune.pretrained.protocol import Pretrained
from megatron_ptune.utils.errors import UserError


def open_pretrained(name: str, revision: str | None = None) -> Pretrained:
    if not is_nemo(name):
        return HuggingFaceModel(ModelFolder(name, revision=revision))
    if revision is not None:
        raise UserError(f"{name} has no revisions. Leave model.language_model_revision out.")
    return NemoModel(NemoArchive(name))
