"""The settings of a stored run that hold for other rows, on another machine and for another user.

They name no file, no dashboard and no code to run.
"""

from collections.abc import Mapping
from typing import Any

from megatron_ptune.config.schema import Config
from megatron_ptune.utils.nested import flattened

_KEYS = {
    "trainer": "devices num_nodes gradient_clip_val",
    "exp_manager": "report_rows create_early_stopping_callback",
    "exp_manager.checkpoint_callback_params": "monitor mode save_top_k save_best_model",
    "exp_manager.early_stopping_callback_params": "monitor mode min_delta patience",
    "model": (
        "virtual_prompt_style seed split_seed global_batch_size tensor_model_parallel_size "
        "pipeline_model_parallel_size pipeline_model_parallel_split_rank data_parallel_size "
        "sequence_parallel activations_checkpoint_granularity activations_checkpoint_method "
        "activations_checkpoint_num_layers"
    ),
    "model.lora": "rank targets",
    "model.p_tuning": "encoder_type encoder_hidden num_layers dropout",
    "model.optim": "name lr module_lr adapter_lr betas momentum weight_decay",
    "model.optim.sched": "name min_lr",
    "model.data": "columns encoding validation_share shuffle skip_bad_rows allow_unknown_answers",
}


def lasting_settings(provenance: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of a run's settings, as far as they are not the defaults."""
    stored, settings = flattened(provenance), dict[str, Any]()
    stored.setdefault("model.split_seed", stored.get("model.seed"))  # as in format version 2
    bare = Config.model_validate({"model": {"language_model_path": "any"}})
    defaults = flattened(bare.model_dump(mode="json"))
    for path, names in _KEYS.items():
        if stored.get(f"{path}.monitor") == "val_custom":  # whose function is not taken along
            continue
        for name in names.split():
            key = f"{path}.{name}"
            if stored.get(key) not in (None, defaults.get(key)):
                section = settings
                for step in path.split("."):
                    section = section.setdefault(step, {})
                section[name] = stored[key]
    return settings
