"""A backbone's own tokenizer, or the one that `model.tokenizer` names."""

from megatron_ptune.config.data_section import TokenizerConfig
from megatron_ptune.pretrained.protocol import Pretrained
from megatron_ptune.pretrained.tokenizer_files import read_tokenizer
from megatron_ptune.tokenization.tokenizer import Tokenizer


def load_tokenizer(choice: TokenizerConfig, pretrained: Pretrained) -> Tokenizer:
    if choice == TokenizerConfig():
        return Tokenizer(pretrained.tokenizer())
    return Tokenizer(read_tokenizer(choice, pretrained.folder))
