"""Tiny tokenizers of each kind, trained on a few sentences."""

import io
import json
from functools import cache

import sentencepiece
from tokenizers import ByteLevelBPETokenizer

WORDS = {
    "fruit": ["apple", "pear", "plum", "ripe melon", "lemon"],
    "animal": ["otter", "grey heron", "fox", "badger", "newt"],
    "tool": ["hammer", "saw", "small chisel", "drill", "spade"],
}
FRAMES = ["I saw the {} today.", "Is that a {}?", "One {}, please!", "My {} is old, but 42 is new."]
CORPUS = [
    f"Text: {frame.format(word)} Kind: {kind} Say it again: yes no"
    for kind, words in WORDS.items()
    for word in words
    for frame in FRAMES
]


@cache
def byte_level_bpe():
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(CORPUS, vocab_size=341, special_tokens=["<|endoftext|>"])
    return tokenizer


@cache
def sentencepiece_model(kind):
    """`unigram` is set up as T5's is, `fairseq` as XLM-R's, and `bpe` as Llama 2's."""
    options = {
        "unigram": {"vocab_size": 120, "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
        "fairseq": {"vocab_size": 120},
        "bpe": {
            "vocab_size": 361,
            "byte_fallback": True,
            "normalization_rule_name": "identity",
            "remove_extra_whitespaces": False,
        },
    }[kind]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*CORPUS, "<>/_|{}$ 0123456789 VIRTUALPROMPT"]),
        model_writer=model,
        model_type="bpe" if kind == "bpe" else "unigram",
        hard_vocab_limit=False,
        character_coverage=1.0,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


def write_tokenizer(folder, kind):
    """`kind` is the name of the file that holds the vocabulary."""
    folder.mkdir(parents=True, exist_ok=True)
    if kind == "tokenizer.json":
        byte_level_bpe().save(str(folder / kind))
    elif kind == "vocab.json":
        byte_level_bpe().save_model(str(folder))
    elif kind == "vocab.txt":
        letters = sorted(set("".join(CORPUS).lower()) - {" "})
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "is", "saw", "##er", "ott"]
        pieces += letters + [f"##{letter}" for letter in letters]
        (folder / kind).write_text("\n".join(pieces))
    elif kind == "tokenizer.model":
        (folder / kind).write_bytes(sentencepiece_model("bpe"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"add_bos_token": True}))
    else:
        (folder / kind).write_bytes(sentencepiece_model("unigram"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"extra_ids": 4}))
