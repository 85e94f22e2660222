"""Hugging Face PEFT, given our rows and our prompt: the benchmarks' peer and the tests' oracle."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from megatron_ptune.data.rows import Row, TokenIds
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.inference.engine.requests import Request

_IGNORED = -100
_LORA_RANK = 16


def avoid_cudnn_attention() -> None:
    """It compiles each new shape, which would make most of PEFT's steps far slower."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def load_model(name: str, dtype: torch.dtype = torch.float32) -> Any:
    import transformers

    avoid_cudnn_attention()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    has_encoder = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    return kind.from_pretrained(name, dtype=dtype).eval()


def with_prompt(model: Any, prompt: Tensor) -> tuple[Any, nn.Parameter]:
    """A PEFT model without dropout that starts from `prompt`, and its trainable tensor.

    A decoder's deep prompt is [virtual tokens, layers, 2, key heads, head size].
    """
    import peft

    kind = peft.PromptTuningConfig if prompt.dim() == 2 else peft.PrefixTuningConfig
    config = kind(
        task_type="SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM",
        num_virtual_tokens=len(prompt),
        num_transformer_submodules=1,
    )
    peer = peft.get_peft_model(model, config).eval()
    parameter = peer.prompt_encoder["default"].embedding.weight
    with torch.no_grad():
        parameter.copy_(prompt.flatten(1))
    return peer, parameter


def with_lora(model: Any) -> Any:
    """A PEFT model without dropout that has a new LoRA on all linear layers."""
    import peft

    settings = peft.LoraConfig(
        r=_LORA_RANK,
        lora_alpha=2 * _LORA_RANK,
        target_modules="all-linear",
        fan_in_fan_out=model.config.model_type == "gpt2",
    )
    peer = peft.get_peft_model(model, settings).eval()
    for module in peer.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.cast_input_dtype_enabled = False  # autocast would only cast them back
    return peer


def compile_by_region(model: Any) -> None:
    """Each layer, which shares one compiled graph with the others, and a decoder's loss."""
    # With a cache, as in prefix tuning, each layer's number makes its graph a different one.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
    for module in model.modules():
        if type(module).__name__ in model._no_split_modules:
            module.compile(dynamic=True)
    if not model.config.is_encoder_decoder:
        model.loss_function = torch.compile(model.loss_function, dynamic=True)


def padded_batch(rows: Sequence[Row]) -> dict[str, Tensor]:
    """Rows that start with their virtual tokens, without those and padded to the longest."""
    inputs, labels = [], []
    for row in rows:
        inputs.append(_real_tokens(row.decoder_ids if row.encoder_ids is None else row.encoder_ids))
        answer = _real_tokens(row.decoder_ids[row.answer_start :])
        before = len(inputs[-1]) - len(answer) if row.encoder_ids is None else 0
        labels.append(torch.cat([torch.full((before,), _IGNORED), answer]))
    return {
        "input_ids": pad_sequence(inputs, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(x) for x in inputs], batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=_IGNORED),
    }


def summed_loss(peer: Any, batch: dict[str, Tensor]) -> Tensor:
    """Returns the sum of the targets' losses. A decoder's head runs on the targets alone."""
    if peer.config.is_encoder_decoder:
        return peer(**batch, use_cache=False).loss * (batch["labels"] != _IGNORED).sum()
    labels = batch["labels"][:, 1:]
    is_target = labels != _IGNORED

    def before_targets(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        own = inputs[0][:, -batch["labels"].shape[1] :]  # a prompt adds places at the start
        return own[:, :-1][is_target]

    with peer.get_output_embeddings().register_forward_pre_hook(before_targets):
        inputs = {key: batch[key] for key in ("input_ids", "attention_mask")}
        logits = peer(**inputs, use_cache=False).logits
    return F.cross_entropy(logits, labels[is_target], reduction="sum")


def generate_answers(
    peer: Any, requests: Sequence[Request], tokenizer: Tokenizer, size: int
) -> list[str]:
    """Greedy decoding, in batches of `size`."""
    texts, has_encoder = [], peer.config.is_encoder_decoder
    if not has_encoder:
        peer.get_base_model().register_forward_pre_hook(_with_positions, with_kwargs=True)
    for batch in (requests[start : start + size] for start in range(0, len(requests), size)):
        inputs = [request.input for request in batch]
        ids = [
            _real_tokens(x.decoder_ids if x.encoder_ids is None else x.encoder_ids) for x in inputs
        ]
        padded, mask = (
            pad_sequence(x, True, padding_side="right" if has_encoder else "left").to(peer.device)
            for x in (ids, list(map(torch.ones_like, ids)))
        )
        outputs = peer.generate(
            input_ids=padded,
            attention_mask=mask,
            max_new_tokens=max(request.params.max_tokens for request in batch),
            do_sample=False,
            pad_token_id=tokenizer.special.eos,
        )
        answers = outputs[:, 1 if has_encoder else padded.shape[1] :].tolist()
        texts += [tokenizer.decode(answer).strip() for answer in answers]
    return texts


def _with_positions(_: Any, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """PEFT's prompts drop the positions, so a row's padding would change its answer."""
    ids = options.get("input_ids")
    count = (options["inputs_embeds"] if ids is None else ids).shape[1]
    positions = (options["attention_mask"].long().cumsum(1) - 1).clamp(min=0)
    return arguments, options | {"position_ids": positions[:, -count:]}


def _real_tokens(ids: TokenIds) -> Tensor:
    return torch.from_numpy(ids[ids >= 0]).long()
