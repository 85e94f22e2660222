"""transformers and PEFT run what is exported for a backbone of the generic family."""

import peft
import pytest
import torch
from safetensors.torch import load_file

from megatron_ptune import load, train
from megatron_ptune.data.records import Record
from megatron_ptune.inference.loading.model_plan import open_tuned
from megatron_ptune.tasks.objective import row_encoder_for
from tests.support.any_decoder import load_eager
from tests.support.engines import exported, usage_in
from tests.support.loras import peft_lora
from tests.support.processes import exit_status, ptune
from tests.support.runs import DEEP, LORA, make_config

ROW = {"text": "the old cat is here"}
METHODS = {"prompt": {}, "prefix": DEEP, "lora": LORA | {"model.optim.lr": 0.05}}


@pytest.fixture
def archive_of(tiny, tmp_path):
    def archive_of(model_type, method):
        changes = METHODS[method] | {"model.data.add_bos": False}
        return train(make_config(tmp_path, tiny(f"any-{model_type}"), changes))

    return archive_of


def assert_scores_our_answer(archive, model, virtual=()):
    """`virtual` has the ids of the virtual tokens, if the model does not add them itself."""
    plan = open_tuned(archive, [])
    (task,) = plan.tasks.values()
    encoder = row_encoder_for(task, plan.tokenizer, plan.backbone.architecture)
    given = encoder.encode_input(Record("", ROW)).decoder_ids
    (ours,) = load(archive).generate([ROW], tokens_to_generate=6, compute_logprob=True)
    ids = torch.tensor([[*virtual, *given[given >= 0], *ours.tokens[:-1]]])
    logits = model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[
        0, -len(ours.tokens) :
    ]
    theirs = logits[:, : plan.backbone.architecture.vocab_size].log_softmax(1)
    assert theirs.argmax(1).tolist() == ours.tokens
    assert theirs.amax(1).tolist() == pytest.approx(ours.logprobs, abs=1e-4)


@pytest.mark.parametrize(
    ("model_type", "method"),
    [
        *((name, "lora") for name in ("gemma4_text", "gpt_oss", "phimoe", "apertus", "phi")),
        *((name, "prompt") for name in ("deepseek_v3", "cohere2", "gemma")),
    ],
)
def test_hf_has_the_published_names(tiny, archive_of, tmp_path, model_type, method):
    folder = exported(archive := archive_of(model_type, method), tmp_path / "hf")
    count = len(usage_in(folder)["virtual_tokens"].get("kind", ()))
    model = load_eager(folder)
    assert_scores_our_answer(archive, model, range(model.config.vocab_size)[::-1][:count][::-1])
    ours, theirs = (load_file(x / "model.safetensors") for x in (folder, tiny(f"any-{model_type}")))
    assert ours.keys() - {"lm_head.weight"} == theirs.keys() - {"lm_head.weight"}


@pytest.mark.parametrize(
    ("model_type", "method"),
    [
        *((name, "lora") for name in ("gemma4_text", "gpt_oss", "deepseek_v3", "ctrl")),
        ("gemma", "prompt"),
        ("gpt_oss", "prefix"),
        ("olmo2", "prefix"),
    ],
)
def test_peft_runs_our_export(tiny, archive_of, tmp_path, model_type, method):
    archive = archive_of(model_type, method)
    ptune("export", archive, "--format", "peft", "--output", tmp_path / "peft")
    model = peft.PeftModel.from_pretrained(load_eager(tiny(f"any-{model_type}")), tmp_path / "peft")
    assert_scores_our_answer(archive, model)


@pytest.mark.parametrize("model_type", ["olmo3", "opt"])
def test_we_run_pefts_lora(tiny, tmp_path, model_type):
    peer = peft_lora(tiny(f"any-{model_type}"), tmp_path / "peft")
    template = "model.task_templates.0.prompt_template=Q: {text} {output}"
    ptune("import", tmp_path / "peft", "--task", "kind", "--output", tmp_path / "a.ptune", template)
    assert_scores_our_answer(tmp_path / "a.ptune", peer)


def test_pefts_prompt_is_refused_where_layers_look_up_ids(tiny, tmp_path, capsys):
    settings = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    peer = peft.get_peft_model(load_eager(tiny("any-gemma4_text")), settings)
    peer.save_pretrained(tmp_path / "peft")
    assert exit_status("import", tmp_path / "peft", "--output", tmp_path / "a.ptune") == 2
    assert "look up token ids" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model_type", "method", "kind", "named"),
    [
        ("gemma4_text", "prompt", "hf", "look up token ids"),
        ("gemma4_text", "prompt", "peft", "look up token ids"),
        ("deepseek_v3", "prefix", "peft", "in another form"),
        ("jetmoe", "prefix", "peft", "in another form"),
        ("phi", "prompt", "hf", "head has a bias"),
    ],
)
def test_what_they_would_run_otherwise_is_refused(
    archive_of, tmp_path, capsys, model_type, method, kind, named
):
    archive = archive_of(model_type, method)
    assert exit_status("export", archive, "--format", kind, "--output", tmp_path / "out") == 2
    assert named in capsys.readouterr().err
