"""Which projections a new task's adapter changes, and whether it can start from a stored one."""

from collections.abc import Mapping

from megatron_ptune.config.prompt_methods import LoraConfig
from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.formats.storage.archive import StoredTask
from megatron_ptune.model.methods.lora import Lora
from megatron_ptune.model.projections import projections
from megatron_ptune.utils.errors import UserError


def lora_ranks(lora: LoraConfig | None, architecture: Architecture) -> dict[str, int]:
    """Returns the rank for each projection that is adapted, by its name."""
    if lora is None:
        return {}
    ranks = {x.name: lora.rank for x in projections(architecture) if x.is_among(lora.targets)}
    if not ranks:
        raise UserError(
            "model.lora.targets is mlp, but every layer has experts, which stay frozen. Set it to "
            "attention."
        )
    return ranks


def check_adapter_start(stored: StoredTask, ranks: Mapping[str, int]) -> None:
    """Raise UserError unless an adapter of these ranks has room for all of any stored one."""
    adapter = Lora.stored(stored.arrays)
    if adapter is None:
        return
    name, highest = stored.spec.name, max(rank for _, rank in adapter.ranks)
    if highest > max(ranks.values(), default=0):
        raise UserError(
            f"The archive's {name!r} has an adapter of rank {highest}. To start from it, set "
            f"model.lora.rank={highest}, or more."
        )
    if any(projection not in ranks for projection, _ in adapter.ranks):
        raise UserError(
            f"The adapter of the archive's {name!r} changes weights that model.lora.targets leaves "
            "out. Set that to all."
        )
