"""`ptune train`, `predict` and `serve` on a GPU, beside the CPU.

The job is a published backbone on clinc-domain. Without the hub or that data, it is a random
backbone on made-up rows.
"""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from megatron_ptune.parallel.environment import cpu_has_bf16
from tests.support.devices import ON_STAND_IN, needs_gpu
from tests.support.models import write_model
from tests.support.processes import PTUNE, ROOT, run
from tests.support.runs import read_metrics, records, write_rows

DATA = ROOT.parent / "shared/data/clinc-domain"
# On a CPU without bf16, the stand-in takes half a minute for a step of the published backbone.
IS_FAST_ENOUGH = not ON_STAND_IN or cpu_has_bf16()
IS_REAL_JOB = DATA.is_dir() and os.environ.get("HF_HUB_OFFLINE") != "1" and IS_FAST_ENOUGH
pytestmark = [
    needs_gpu,
    pytest.mark.nightly,
    pytest.mark.together,
    pytest.mark.timeout(900),  # the first use of a model downloads it
]
FLOAT32 = "trainer.precision=32"


def first_rows(split, count):
    if not IS_REAL_JOB:
        return [{"text": x["text"], "label": x["label"]} for x in records(count, skip=len(split))]
    lines = (DATA / f"{split}.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for line in lines[:count]]


def ptune(*arguments):
    """What it wrote to standard error."""
    result = run([*PTUNE, *map(str, arguments)], timeout=600)
    assert result.returncode == 0, result.stderr
    assert " is off" not in result.stderr
    return result.stderr


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The folder of each run, by its device and precision, and what the run wrote."""
    folder = tmp_path_factory.mktemp("clinc-domain")
    backbone = "distilbert/distilgpt2"
    if not IS_REAL_JOB:
        backbone = write_model(tmp_path_factory.mktemp("random"), "llama3", head_dim=64)
    training = write_rows(folder / "training.jsonl", first_rows("training", 320))
    validation = write_rows(folder / "validation.jsonl", first_rows("validation", 32))
    settings = [
        *("--config", ROOT / "configs/clinc_domain.yaml"),
        f"model.language_model_path={backbone}",
        "model.virtual_prompt_style=deep-prompt-tuning",
        "model.optim.lr=0.01",  # at the default, each update magnifies the rounding before it
        "model.optim.name=muon",
        "model.data.dataset_root=null",
        f"model.data.train_ds=[{training}]",
        f"model.data.validation_ds=[{validation}]",
        *("trainer.max_steps=20", "trainer.val_check_interval=20", "exp_manager.report_rows=0"),
    ]
    runs = {}
    for name, precision in (("cpu", [FLOAT32]), ("gpu", [FLOAT32]), ("gpu-default", [])):
        own = f"trainer.accelerator={name[:3]}", f"exp_manager.explicit_log_dir={folder / name}"
        runs[name] = folder / name, ptune("train", *settings, *own, *precision)
    return runs


def losses(folder, key):
    return read_metrics({"exp_manager": {"explicit_log_dir": folder}}, key)


@pytest.mark.parametrize(("name", "tolerance"), [("gpu", 2e-3), ("gpu-default", 0.05)])
def test_training_gives_the_cpus_losses(runs, name, tolerance):
    (folder, _), (plain, _) = runs[name], runs["cpu"]
    for key in ("train_loss", "val_loss"):
        assert losses(folder, key) == pytest.approx(losses(plain, key), rel=tolerance)
    first, last = losses(folder, "train_loss")[0], losses(folder, "val_loss")[-1]
    assert last < (first / 2 if IS_REAL_JOB else first)


def test_a_default_run_has_every_fast_path(runs):
    _, log = runs["gpu-default"]
    for routine in ("precision bf16", "PyTorch's FlashAttention", "fused kernels", "CUDA graphs"):
        assert routine in log


def test_predict_and_serve_give_the_cpus_answers(runs, tmp_path):
    servers = pytest.importorskip("tests.support.servers")
    (archive, _), rows, answers = runs["gpu"], first_rows("test", 48), {}
    data = write_rows(tmp_path / "test.jsonl", rows)
    for device in ("cpu", "gpu"):
        output = tmp_path / f"{device}.jsonl"
        ptune(
            "predict", archive, data, "--output", output, f"trainer.accelerator={device}", FLOAT32
        )
        answers[device] = [
            json.loads(line)["prediction"] for line in output.read_bytes().splitlines()
        ]
    assert answers["gpu"] == answers["cpu"]
    assert len(set(answers["cpu"])) > 1

    settings = "trainer.accelerator=gpu", FLOAT32, "model.kv_cache_tokens=2000"
    with servers.serving(archive, *settings) as server, ThreadPoolExecutor(8) as pool:

        def answer(row):
            return server.complete("clinc-domain", row["text"], temperature=0).choices[0].text

        assert server.models() >= {"clinc-domain"}
        assert list(pool.map(answer, rows)) == answers["cpu"]
        assert " is off" not in server.log
