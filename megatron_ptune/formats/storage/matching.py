"""Whether a backbone, a tokenizer and a speech encoder are those of stored prompts."""

from collections.abc import Iterable

from megatron_ptune.config.data_section import TokenizerConfig
from megatron_ptune.formats.storage.archive import Archive, StoredTask
from megatron_ptune.formats.storage.stored_schema import BackboneRecord
from megatron_ptune.model.backbone import Backbone
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)


def record_backbone(backbone: Backbone, fingerprint: str | None) -> BackboneRecord:
    """Returns what an archive stores of its backbone. Imported prompts have no `fingerprint`."""
    folder = backbone.folder
    return BackboneRecord(
        name=folder.lasting_name,
        revision=folder.revision,
        fingerprint=fingerprint,
        dense_fingerprint=None if fingerprint is None else _dense_fingerprint(backbone),
        hidden_size=backbone.architecture.hidden_size,
        config=folder.settings("config.json"),
    )


def check_backbone(stored: BackboneRecord, loaded: BackboneRecord, *, insist: bool) -> None:
    """Raise UserError if the weights are not the stored ones; with `insist`, only warn."""
    has_same_weights = stored.fingerprint in (None, loaded.fingerprint)
    if has_same_weights and not differ_in_dense(stored, loaded):
        return
    revision = f" at revision {stored.revision}" if stored.revision else ""
    difference = (
        f"The prompts were tuned on {stored.name}{revision}, whose fingerprint was "
        f"{stored.fingerprint}. {loaded.name} has other weights: {loaded.fingerprint}."
    )
    if has_same_weights:
        difference = (
            f"The prompts were tuned on {stored.name}{revision}. {loaded.name} has other Dense "
            "modules now."
        )
    if loaded.hidden_size != stored.hidden_size:
        raise UserError(f"{difference} Give the original with --backbone PATH.")
    if not insist:
        raise UserError(
            f"{difference} Give the original with --backbone PATH, or insist with "
            "model.allow_other_backbone=true."
        )
    logger.warning(difference)


def differ_in_dense(*records: BackboneRecord) -> bool:
    """Returns whether two have unlike Dense modules. Archives of versions 1 and 2 use none."""
    return len({x.dense_fingerprint for x in records} - {None}) > 1


def _dense_fingerprint(backbone: Backbone) -> str | None:
    from megatron_ptune.model.layers.sentence_layers import dense_fingerprint  # it needs torch

    if backbone.architecture.generates:
        return None
    return dense_fingerprint(backbone.folder, backbone.architecture.hidden_size)


def speech_fingerprints(tasks: Iterable[StoredTask]) -> set[str]:
    """Returns the fingerprints of the tasks' speech encoders. Versions 1 and 2 store none."""
    return {known for task in tasks if (known := task.tuning.speech_fingerprint)}


def check_tokenizer_is_stored(choice: TokenizerConfig, archive: Archive) -> None:
    """Raise UserError if a config names another tokenizer than the archive's."""
    if choice.model_dump(exclude_none=True) not in ({}, archive.tokenizer_source):
        raise UserError("model.tokenizer: the archive brings its own. Leave the setting out.")
