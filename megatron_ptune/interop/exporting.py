"""An archive's prompts, written for PEFT, NeMo or TensorRT-LLM."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from megatron_ptune.backbones.backbone import Backbone
from megatron_ptune.config.data_section import FRAMING_KEYS
from megatron_ptune.config.schema import ModelConfig
from megatron_ptune.config.task import TaskConfig
from megatron_ptune.data.framing import frame_rows
from megatron_ptune.data.row_encoder import RowEncoder
from megatron_ptune.interop.formats.peft import adapter_files
from megatron_ptune.interop.nemo.training_config import NEMO_TASK_KEYS
from megatron_ptune.interop.obstacles import Format, obstacle
from megatron_ptune.interop.usage import USAGE, describe_usage
from megatron_ptune.specs.prompt import EMBEDDINGS, PROJECTOR, Prompt, check_fits, depths_of
from megatron_ptune.storage.tar import write_tar
from megatron_ptune.tokenization.tokenizer import Tokenizer
from megatron_ptune.utils.atomic import explained_write_errors, refuse_to_replace, write_atomically
from megatron_ptune.utils.errors import UserError, suggest


class Exporter:
    def __init__(
        self,
        model: ModelConfig,
        backbone: Backbone,
        tokenizer: Tokenizer,
        prompts: dict[str, Prompt],
    ) -> None:
        self._model, self._backbone, self._prompts = model, backbone, prompts
        self._tokenizer = tokenizer
        self._framing = frame_rows(model.data, tokenizer, backbone.architecture)

    def write(self, target: Format, output: Path, task: str | None, *, force: bool) -> list[Path]:
        """All tasks, or the one that is named. Returns the files that it wrote."""
        tasks = self._chosen(target, task)
        usage = describe_usage(
            self._model, tasks, self._framing, self._tokenizer, self._ends(tasks)
        )
        if target != "peft" and output.is_dir():
            raise UserError(f"The output {output} is a folder. Name a file to write.")
        if target == "nemo":
            _make_way([output], force)
            write_tar(output, self._nemo_files(tasks) | {f"./{USAGE}": usage})
            return [output]
        if target == "npy":
            if output.suffix == ".json":
                raise UserError(f"{output} is where the table's description goes. End it in .npy.")
            files = {output: self._table(tasks), output.with_suffix(".json"): usage}
        else:
            folder, prompt = self._backbone.folder, self._prompts[tasks[0].taskname]
            own = adapter_files(
                prompt, self._backbone.architecture, folder.lasting_name, folder.revision
            )
            files = {output / name: content for name, content in (own | {USAGE: usage}).items()}
        _make_way(list(files), force)
        for path, content in files.items():
            write_atomically(path, content)
        return list(files)

    def _chosen(self, target: Format, name: str | None) -> list[TaskConfig]:
        model, architecture = self._model, self._backbone.architecture
        names = [task.taskname for task in model.task_templates]
        if name is not None and name not in names:
            raise UserError(f"The archive has no task {name!r}. {suggest(name, names)}")
        tasks = [task for task in model.task_templates if name in (None, task.taskname)]
        if target == "peft" and len(tasks) > 1:
            raise UserError(
                f"A PEFT adapter holds one task. Choose with --task: {', '.join(names)}."
            )
        depths = depths_of(self._prompts)
        for task in tasks:
            has_speech = PROJECTOR in self._prompts.get(task.taskname, {})
            if reason := obstacle(
                target,
                task,
                depths.get(task.taskname),
                model.data,
                architecture,
                has_speech=has_speech,
            ):
                raise UserError(f"{task.taskname!r} cannot be exported as {target}: {reason}.")
            check_fits(task.taskname, self._prompts[task.taskname], architecture)
        return tasks

    def _ends(self, tasks: Sequence[TaskConfig]) -> frozenset[int]:
        encoders = (RowEncoder(task, self._tokenizer, self._framing, None) for task in tasks)
        return self._backbone.end_tokens.union(*(encoder.end_tokens for encoder in encoders))

    def _table(self, tasks: Sequence[TaskConfig]) -> bytes:
        longest = max(task.total_virtual_tokens for task in tasks)
        tables = (self._prompts[task.taskname][EMBEDDINGS] for task in tasks)
        padded = [np.pad(table, ((0, longest - len(table)), (0, 0))) for table in tables]
        np.save(content := io.BytesIO(), np.stack(padded))
        return content.getvalue()

    def _nemo_files(self, tasks: Sequence[TaskConfig]) -> dict[str, bytes]:
        import torch

        from megatron_ptune.interop.nemo.prompt_tables import prompt_files

        model, folder = self._model, self._backbone.folder
        data = model.data.model_dump(
            include={*FRAMING_KEYS, "max_seq_length"} - {"bos_after_prompt"}
        )
        data["decoder_starts_with_pad"] = self._framing.decoder_opening[:1] == (
            self._tokenizer.special.pad,
        )
        config = {
            "language_model_path": folder.lasting_name,
            "task_templates": [task.model_dump(include=NEMO_TASK_KEYS) for task in tasks],
            "data": data,
            "seed": model.seed,
            "global_batch_size": model.global_batch_size,
            "micro_batch_size": model.global_batch_size,
        }
        for key in ("tensor_model_parallel_size", "pipeline_model_parallel_size"):
            # NeMo does not reshard: the prompts must be laid out as their backbone is.
            config[key] = getattr(self._backbone.pretrained.saved_layout, key.split("_")[0])
        tables = {t.taskname: torch.tensor(self._prompts[t.taskname][EMBEDDINGS]) for t in tasks}
        return prompt_files(config, tables)


def _make_way(paths: Sequence[Path], force: bool) -> None:
    for path in paths:
        refuse_to_replace(path, force=force)
    with explained_write_errors(paths[0]):
        paths[0].parent.mkdir(parents=True, exist_ok=True)
