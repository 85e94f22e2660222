"""What a server starts from: its backbone, and the tasks that may join it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from megatron_ptune.config.data_section import TokenizerConfig
from megatron_ptune.config.specs.layout import LayoutError
from megatron_ptune.config.specs.prompt import Prompt
from megatron_ptune.config.specs.server_settings import ServerSettings
from megatron_ptune.config.specs.task_request import TaskRequest
from megatron_ptune.config.specs.task_spec import TaskDefaults, TaskSpec
from megatron_ptune.config.task import TaskConfig
from megatron_ptune.data.tokenization.chat_template import read_chat_template
from megatron_ptune.formats.storage.archive import archive_path, read_archive
from megatron_ptune.formats.storage.matching import check_backbone
from megatron_ptune.formats.storage.stored_schema import BackboneRecord
from megatron_ptune.inference.loading.model_plan import ModelPlan, open_bare, open_tuned
from megatron_ptune.model.methods import check_fits
from megatron_ptune.pretrained.sentence_encoder import read_sentence_encoder
from megatron_ptune.tasks.resolve.sentences import as_the_folder_says, longest_row
from megatron_ptune.tasks.resolve.specs import resolve_task
from megatron_ptune.tasks.resolve.templates import complete_templates
from megatron_ptune.utils.errors import UserError


@dataclass(frozen=True, eq=False)
class ServedTask:
    """A task that a server offers, with its prompt if it has one."""

    spec: TaskSpec
    prompt: Prompt | None


def open_base(settings: ServerSettings) -> ModelPlan:
    """Returns the plan of the server's backbone.

    That is the first archive's, the one named, or that of the folder's oldest archive.
    """
    folder, overrides = settings.prompt_dir, settings.overrides
    if folder is not None and not folder.is_dir():
        raise UserError(f"--prompt-dir: {folder} is no folder. Make it first.")
    keys = [override.partition("=")[0] for override in overrides]
    has_one_archive = len(settings.archives) == 1 and folder is None
    if not has_one_archive and any(key.startswith("model.task_templates") for key in keys):
        raise UserError("model.task_templates counts one archive's tasks. Serve only that one.")
    try:
        plan = _open_backbone(settings, is_named="model.language_model_path" in keys)
    except LayoutError as error:  # its alternative fills the ranks with replicas
        raise error.without_alternative() from None
    if (layout := plan.placement.layout).data > 1:
        raise UserError(
            f"A server is one replica, but its {layout.world_size} ranks would make "
            f"{layout.data}. Raise model.tensor_model_parallel_size, or start several servers."
        )
    return plan


def _open_backbone(settings: ServerSettings, *, is_named: bool) -> ModelPlan:
    if settings.archives:
        return open_tuned(settings.archives[0], settings.overrides)
    if is_named:
        return open_bare(settings.overrides)
    paths = [] if settings.prompt_dir is None else archives_in(settings.prompt_dir)
    # One for another backbone that came later must not take the server over at a restart.
    paths.sort(key=lambda path: path.stat().st_mtime)
    if first := next(filter(_is_whole, paths), None):
        return open_tuned(first, settings.overrides)
    raise UserError("Give an ARCHIVE, a --prompt-dir that has one, or --backbone.")


def archives_in(folder: Path) -> list[Path]:
    """Returns a folder's own archives, and those of the runs in it. Raises OSError."""
    paths = []
    for entry in sorted(folder.iterdir()):
        with suppress(PermissionError):  # another user's folder, such as lost+found
            path = archive_path(entry)
            if not entry.name.startswith(".") and path.suffix == ".ptune" and path.is_file():
                paths.append(path)
    return paths


def backbone_name(plan: ModelPlan) -> str:
    """Returns the backbone's name as a model. Clients are not told a folder's path."""
    return plan.backbone.folder.short_name


def backbone_task(plan: ModelPlan, overrides: Sequence[str]) -> ServedTask | None:
    """Returns the bare backbone's task: a chat model chats, and BERT embeds."""
    architecture, name = plan.backbone.architecture, backbone_name(plan)
    if not architecture.generates:
        settings = {"objective": "retrieval"}
    elif not architecture.has_encoder and read_chat_template(plan.backbone.folder):
        settings = {"messages_field": "messages"}
    else:
        return None
    (entry,) = complete_templates([TaskConfig.model_validate({"taskname": name, **settings})], name)
    task, defaults = TaskRequest.of(entry), TaskDefaults.of(plan.plain)
    if not architecture.generates and (encoder := read_sentence_encoder(plan.backbone.folder)):
        task = as_the_folder_says(task, encoder, plan.backbone, plan.tokenizer)
        task = task.with_options({"normalize": encoder.normalizes})
        if not any(x.partition("=")[0].endswith("data.max_seq_length") for x in overrides):
            defaults = defaults.with_length(longest_row(encoder, plan.backbone))
    spec = resolve_task(task, defaults, None, plan.backbone, plan.tokenizer, TokenizerConfig())
    return ServedTask(spec, None)


def served_tasks(plan: ModelPlan, base: ModelPlan, loaded: BackboneRecord) -> dict[str, ServedTask]:
    """Returns the tasks of the plan's archive, if they are for the backbone that was loaded."""
    assert plan.archive is not None
    stored = plan.archive.backbone
    check_backbone(stored, loaded, insist=base.allow_other_backbone)
    names = [loaded.name, base.archive and base.archive.backbone.name]
    if stored.fingerprint is None and stored.name not in names and not base.allow_other_backbone:
        raise UserError(
            f"The prompts were imported for {stored.name}, and not for {loaded.name}. If the two "
            "are the same, set model.allow_other_backbone=true."
        )
    if backbone_name(base) in plan.tasks:
        raise UserError("A task has the backbone's own name. Use `ptune prompts rename`.")
    for name, prompt in plan.prompts.items():
        check_fits(name, prompt, base.backbone.architecture)
    return {name: ServedTask(spec, plan.prompts.get(name)) for name, spec in plan.tasks.items()}


def _is_whole(path: Path) -> bool:
    try:
        read_archive(path)
    except UserError:
        return False
    return True
