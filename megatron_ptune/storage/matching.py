"""Whether the backbone that was loaded is the one that stored prompts were tuned on."""

from collections import defaultdict

from megatron_ptune.backbones.backbone import Backbone
from megatron_ptune.storage.archive import Archive
from megatron_ptune.storage.stored_schema import BackboneRecord
from megatron_ptune.utils.errors import UserError, first_few
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)


def record_backbone(backbone: Backbone, fingerprint: str | None) -> BackboneRecord:
    folder = backbone.folder
    return BackboneRecord(
        name=folder.lasting_name,
        revision=folder.revision,
        fingerprint=fingerprint,
        hidden_size=backbone.architecture.hidden_size,
        config=folder.settings("config.json"),
    )


def check_backbone(stored: BackboneRecord, loaded: BackboneRecord, *, insist: bool) -> None:
    if stored.fingerprint in (None, loaded.fingerprint):
        return
    revision = f" at revision {stored.revision}" if stored.revision else ""
    difference = (
        f"The prompts were tuned on {stored.name}{revision}, whose fingerprint was "
        f"{stored.fingerprint}. {loaded.name} has other weights: {loaded.fingerprint}."
    )
    if loaded.hidden_size != stored.hidden_size:
        raise UserError(f"{difference} Give the original with --backbone PATH.")
    if not insist:
        raise UserError(
            f"{difference} Give the original with --backbone PATH, or insist with "
            "model.allow_other_backbone=true."
        )
    logger.warning(difference)


def notice_quantization(archive: Archive, quantization: str | None, integer_products: bool) -> None:
    """Once for each other form of the weights that some of its prompts were tuned through."""

    def described(kind: str | None, has_integers: bool) -> str:
        return f"{kind or 'unquantised'} weights{' with integer products' * has_integers}"

    by_form, now = defaultdict(list), (quantization, integer_products)
    for name, task in archive.tasks.items():
        if (
            task.arrays
            and (form := (task.tuning.quantization, task.tuning.integer_products)) != now
        ):
            by_form[form].append(name)
    for (kind, has_integers), names in by_form.items():
        settings = f"model.quantization={kind or 'null'}"
        if has_integers != integer_products:
            settings += f" model.integer_products={str(has_integers).lower()}"
        logger.warning(
            f"{first_few(names)}: tuned through {described(kind, has_integers)}, and now on "
            f"{described(*now)}, so scores may differ a little. For the same, set {settings}."
        )
