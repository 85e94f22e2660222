"""What a stage computes on: flat runs of tokens, and who attends to whom."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from megatron_ptune.config.specs.external import Attachment
from megatron_ptune.kernels.attention.gpu_kernel import StaticPlan
from megatron_ptune.kernels.attention.plan import AttentionPlan, DecodePlan
from megatron_ptune.model.batching.kv_cache import SlotMapping
from megatron_ptune.model.batching.recurrent_run import AnyRecurrentRun

LONG_ROW = 2**30
"""Added to the `positions` of a row that is longer than its architecture's `longrope_threshold`."""


@dataclass(frozen=True, eq=False)
class MixedPlan:
    """The plans of a step that decodes and prefills.

    The decoding queries come first. `prefill` counts its own from 0.
    """

    decode: "AnyAttentionPlan"
    prefill: "AnyAttentionPlan"
    num_decoding: int


AnyAttentionPlan = AttentionPlan | DecodePlan | MixedPlan | StaticPlan


@dataclass(frozen=True)
class Queries:
    """Tokens that a layer computes, and what they attend to."""

    positions: Tensor
    adapters: Tensor
    """Each token's place among the stacked adapters."""
    self_plan: AnyAttentionPlan
    cross_plan: AnyAttentionPlan | None = None


@dataclass(frozen=True)
class TokenRun:
    """The packed tokens that one stack reads."""

    ids: Tensor
    """Vocabulary ids; `~k` stands for token k of the stacked prompts."""
    queries: Queries
    token_types: Tensor | None = None
    """Each token's BERT segment, or None if all have the first."""


@dataclass(frozen=True)
class Microbatch:
    """The inputs of one pass through a stage."""

    encoder: TokenRun | None
    decoder: TokenRun
    output_indices: Tensor
    """The tokens of `decoder` whose final hidden state is wanted. A shared one may recur."""
    output_queries: Queries
    decoder_cache: SlotMapping | None = None
    encoder_cache: SlotMapping | None = None
    attachments: Sequence[tuple[str, Attachment]] = ()
    """The rows' attachments, by task. Their embeddings follow the shallow prompts in the stack."""
    recurrent_runs: Sequence[AnyRecurrentRun] = ()
    """The runs for any recurrent layers, which divide the tokens of `decoder`, in order."""
