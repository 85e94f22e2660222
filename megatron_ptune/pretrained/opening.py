"""The one place that tells the kinds of checkpoint apart."""

from contextlib import suppress
from pathlib import Path

from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.config.yaml_io import BACKBONE_KEY
from megatron_ptune.pretrained.hugging_face import HuggingFaceModel
from megatron_ptune.pretrained.megatron.adapters import cited_base, found_base, is_adapter
from megatron_ptune.pretrained.megatron.containers import (
    BASE_SEPARATOR,
    CheckpointFolder,
    Container,
    is_checkpoint_folder,
    open_folder,
    open_nemo2,
)
from megatron_ptune.pretrained.megatron.distributed_checkpoint import DistributedCheckpoint
from megatron_ptune.pretrained.megatron.mcore_model import Factors, McoreModel
from megatron_ptune.pretrained.model_folder import ModelFolder
from megatron_ptune.pretrained.nemo.nemo_file import CONFIG, NemoArchive, is_nemo
from megatron_ptune.pretrained.nemo.nemo_model import NemoModel
from megatron_ptune.pretrained.protocol import Pretrained
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)


def open_pretrained(name: str, revision: str | None = None) -> Pretrained:
    """Returns the checkpoint of that name. `ADAPTER::BASE` names an adapter and its base."""
    own, _, base = name.partition(BASE_SEPARATOR)
    if Path(name).expanduser().exists():
        own, base = name, ""
    if not (base or _is_megatrons(own)):
        return HuggingFaceModel(ModelFolder(name, revision=revision))
    if revision is not None:
        raise UserError(f"{name} has no revisions. Leave model.language_model_revision out.")
    opened = _open(own, BACKBONE_KEY)
    if isinstance(opened, Container) and is_adapter(opened):
        return McoreModel(opened, _base_of(opened, base))
    if base:
        raise opened.folder.error(f"it is no adapter. Leave {BASE_SEPARATOR}{base} out")
    return McoreModel(opened) if isinstance(opened, Container) else opened


def is_adapter_checkpoint(name: str) -> bool:
    """Returns whether a name is a Megatron adapter's. Raises UserError for a damaged checkpoint."""
    own = name.partition(BASE_SEPARATOR)[0]
    if not own or is_nemo(own) or not is_checkpoint_folder(Path(own).expanduser()):
        return False
    return is_adapter(open_folder(own, BACKBONE_KEY))


def base_of_adapter(name: str) -> str:
    """Returns where a Megatron adapter's base is, or else where the adapter says that it is."""
    adapter = open_folder(name, BACKBONE_KEY)
    return found_base(adapter) or cited_base(adapter)


def low_rank_factors(name: str, base: str, architecture: Architecture) -> dict[str, Factors]:
    """Returns a Megatron adapter's A and scaled B, by the key of the weight that they change."""
    adapter = open_folder(name, BACKBONE_KEY)
    return McoreModel(adapter, _base_of(adapter, base)).low_rank_factors(architecture)


def with_base(adapter: str, base: str) -> str:
    """Returns the name of an adapter checkpoint over this base."""
    return BASE_SEPARATOR.join([adapter.partition(BASE_SEPARATOR)[0], base])


def overridden_backbone(written: str, given: str) -> str:
    """Returns the backbone that an override means: `given`, or an adapter over it as its base."""
    own, _, base = written.partition(BASE_SEPARATOR)
    adapter = None if given == written else _adapter_at(own)
    if adapter is None or BASE_SEPARATOR in given or not _is_megatrons(given) or _adapter_at(given):
        return given
    if Path(base).exists() if base else found_base(adapter):
        logger.warning(
            f"{given} takes the place of the adapter {own}, whose LoRA is then not used. To use it "
            f"as that adapter's base, give {with_base(own, given)}."
        )
        return given
    return with_base(own, given)


def _is_megatrons(name: str) -> bool:
    return is_nemo(name) or is_checkpoint_folder(Path(name).expanduser())


def _adapter_at(name: str) -> Container | None:
    with suppress(UserError):
        return open_folder(name, BACKBONE_KEY) if is_adapter_checkpoint(name) else None
    return None


def _open(name: str, setting: str) -> Container | NemoModel:
    if not is_nemo(name):
        return open_folder(name, setting)
    archive = NemoArchive(name, setting)
    if archive.is_nemo2:
        return open_nemo2(archive, archive.distributed_weights())
    if not archive.is_distributed:
        return NemoModel(archive)
    checkpoint = DistributedCheckpoint(archive.distributed_weights())
    return Container("nemo1", archive, checkpoint, CONFIG, archive.config)


def _base_of(adapter: Container, named: str) -> Container:
    folder, name = adapter.folder, named or found_base(adapter)
    if name is None:
        raise folder.error(
            f"this adapter's base, {cited_base(adapter) or 'which it does not name'}, is not on "
            f"this machine. Say where it is, with --backbone {with_base(folder.name, 'BASE')}"
        )
    base = _open(name, f"The base of {folder.name}")
    if not isinstance(base, Container) or is_adapter(base):
        raise folder.error(f"its base, {name}, is no whole megatron-core model. Name one that is")
    is_as_cited = name == cited_base(adapter) and Path(name).is_absolute()
    if isinstance(folder, CheckpointFolder) and not is_as_cited:
        folder.base = base.folder.lasting_name
    return base
