"""A row's real tokens are transformers', however the tokenizer was saved."""

import shutil
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_ptune.config.data_section import DataConfig, TokenizerConfig
from megatron_ptune.config.model_section import BaseModelConfig
from megatron_ptune.config.specs.task_request import TaskRequest
from megatron_ptune.config.task import TaskConfig
from megatron_ptune.data.records import Record
from megatron_ptune.data.tokenization.loading import load_tokenizer
from megatron_ptune.model.backbone import open_backbone
from megatron_ptune.pretrained.tokenizers import conversion
from megatron_ptune.pretrained.tokenizers.transformers_tokenizer import convert
from megatron_ptune.tasks.objective import row_encoder_for
from megatron_ptune.tasks.resolve.specs import resolve_task, resolve_task_defaults
from megatron_ptune.tasks.resolve.templates import complete_templates
from tests.support.tokenizer_folders import KINDS, reference_tokenizer, write_tokenizer_folder

WORDS = ["the", "Otter", "saw", "42", "'s", "<part>", "[x]", "é", "e\u0301", "漢字", "😊", "\ufb01"]
WORDS += ["\u0434\u0430", "\u0646\u0639\u0645", "\u0939\u093f"]
PIECES = st.lists(st.sampled_from([*WORDS, " ", " ", "  ", "\n", "\t", "\u00a0"]), max_size=6)
TEXTS = PIECES.map("".join)
ENCODERS = [kind for kind in KINDS if "bert" in kind]
V0, V1 = "<|VIRTUAL_PROMPT_0|>", "<|VIRTUAL_PROMPT_1|>"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Converted in this process, which saves starting transformers for each."""

    def run_here(files, origin, config):
        folder = tmp_path_factory.mktemp("staged")
        for name, content in files.items():
            (folder / name).write_bytes(content)
        return convert(folder, dict(config)).encode()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(conversion, "_run_transformers", run_here)
        yield cache(lambda kind: write_tokenizer_folder(tmp_path_factory.mktemp(kind), kind))


def encoder_for(folder, template, choice=None, version=None, **task):
    backbone, choice = open_backbone(str(folder)), TokenizerConfig(**choice or {})
    tokenizer = load_tokenizer(choice, backbone.pretrained)
    generates = backbone.architecture.generates
    task.setdefault("objective", "generation" if generates else "classification")
    splits = [2] * template.count("<|VIRTUAL")
    given = TaskConfig(
        taskname="t",
        prompt_template=template,
        answer_field="y",
        virtual_token_splits=splits,
        **task,
    )
    (completed,) = complete_templates([given], "config")
    data = DataConfig(tokenization_version=version)
    defaults = resolve_task_defaults(BaseModelConfig(), data, backbone, tokenizer)
    spec = resolve_task(TaskRequest.of(completed), defaults, "input", backbone, tokenizer, choice)
    return row_encoder_for(spec, tokenizer, backbone.architecture)


def tokens(encoder, **fields):
    encoded = encoder.encode_input(Record("here", fields))
    return encoded.decoder_ids if encoded.encoder_ids is None else encoded.encoder_ids


def real(ids):
    return ids[ids >= 0].tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_markers_change_no_token_wherever_they_stand(folders, kind):
    theirs = reference_tokenizer(folders(kind))
    encoder = encoder_for(folders(kind), V0 + "{a}" + V1 + "{b}:{y}")

    @settings(max_examples=40)
    @given(TEXTS, TEXTS)
    def check(a, b):
        ids = tokens(encoder, a=a, b=b)
        assert real(ids) == theirs.encode(f"{a}{b}:")
        assert ids[ids < 0].tolist() == [-1, -2, -3, -4]

    check()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("around", ["{a} V{b}", "{a}V {b}"])
def test_a_marker_stands_between_its_words(folders, kind, around):
    encoder = encoder_for(folders(kind), around.replace("V", V0) + "{y}")
    ids = tokens(encoder, a="the saw", b="is")
    before, after = np.split(ids, [int(np.argmin(ids >= 0))])
    decode = encoder.tokenizer.decode
    assert (decode(real(before)).strip(), decode(real(after)).strip()) == ("the saw", "is")


@pytest.mark.parametrize("kind", ["llama", "llama-legacy"])
def test_text_after_a_special_token_and_a_marker_gains_no_space(folders, kind):
    theirs = reference_tokenizer(folders(kind)).encode("<s>[INST] a", add_special_tokens=False)
    assert real(tokens(encoder_for(folders(kind), f"<s>{V0}[INST] {{a}}{{y}}"), a="a")) == theirs


def test_version_1_splits_the_text_at_its_markers(folders):
    theirs = reference_tokenizer(folders("qwen2"))
    encoder = encoder_for(folders("qwen2"), "Say " + V0 + "{a}{y}", version=1)
    assert real(tokens(encoder, a="it")) == theirs.encode("Say ") + theirs.encode("it")


@pytest.mark.parametrize("kind", ENCODERS)
@pytest.mark.parametrize("separator", ["[SEP]", " [SEP] "])
def test_a_pair_has_its_backbones_separator_and_token_types(folders, kind, separator):
    theirs = reference_tokenizer(folders(kind))
    encoder = encoder_for(folders(kind), V0 + "{a}" + separator + "{b}")

    @settings(max_examples=20)
    @given(TEXTS, TEXTS)
    def check(a, b):
        encoded = encoder.encode_input(Record("here", {"a": f"a{a}", "b": f"{b}b"}))
        expected = theirs(f"a{a}", f"{b}b")
        assert real(encoded.encoder_ids) == expected.input_ids
        second = len(encoded.encoder_ids) - encoded.second_start if encoded.second_start else 0
        assert second == sum(expected.get("token_type_ids", []))

    check()


@pytest.mark.parametrize("kind", ENCODERS)
def test_words_are_tokenised_one_by_one(folders, kind):
    theirs = reference_tokenizer(folders(kind), add_prefix_space=True)
    encoder = encoder_for(folders(kind), V0 + "{words}", objective="token-classification")

    @settings(max_examples=30)
    @given(st.lists(st.sampled_from([*WORDS, "New York"]), min_size=1, max_size=6))
    def check(words):
        encoded = encoder.encode_input(Record("here", {"words": words}))
        expected = theirs(words, is_split_into_words=True)
        assert real(encoded.encoder_ids) == expected.input_ids
        firsts = [expected.word_ids().index(number) + 2 for number in range(len(words))]
        assert list(encoded.word_positions) == firsts

    check()


@pytest.mark.parametrize("kind", ["xlm-roberta", "bert-cased", "t5", "llama"])
@pytest.mark.parametrize("is_beside_its_settings", [True, False])
def test_a_named_file_is_read_as_in_its_folder(folders, tmp_path, kind, is_beside_its_settings):
    path = folders(kind) / KINDS[kind][1]
    if not is_beside_its_settings:
        path = shutil.copy(path, tmp_path / f"mine{path.suffix}")
    encoder = encoder_for(folders(kind), V0 + "{a}:{y}", {"model": str(path)})
    text = "The Otter is 42漢字"
    assert real(tokens(encoder, a=text)) == reference_tokenizer(folders(kind)).encode(f"{text}:")


@pytest.mark.parametrize("kind", ["gpt2-added-tokens", "bert", "bert-cased", "llama"])
def test_a_model_type_that_transformers_lacks_is_read_by_its_files(folders, tmp_path, kind):
    folder = shutil.copytree(folders(kind), tmp_path / "new")
    (folder / "config.json").write_text('{"model_type": "newcomer"}')
    encoder = encoder_for(folders(kind), V0 + "{a}:{y}", {"type": str(folder)})
    text = "The Otter is 42<part>"
    assert real(tokens(encoder, a=text)) == reference_tokenizer(folders(kind)).encode(f"{text}:")
