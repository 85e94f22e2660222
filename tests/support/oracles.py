"""Our results beside those of transformers and PEFT, for the tiny models and the real ones."""

import torch

from benchmarks.peer import padded_batch, with_prompt
from megatron_ptune.data.packing import pack_rows
from tests.support.models import load_reference
from tests.support.runs import (
    KIND_TASK,
    loss_and_gradient,
    make_config,
    make_tuner,
    relative_error,
)

TOLERANCE = 1e-4


def assert_logits_equal_transformers(folder, backbone, reference=None):
    """At every position of rows that are packed together."""
    changes = {"model.virtual_prompt_style": "no-prompts"}
    task = KIND_TASK | {"answer_only_loss": False}
    plan, tuner = make_tuner(make_config(folder, backbone, changes, [task]))
    rows, stage = plan.validation_rows, tuner.objective.stage
    model = load_reference(reference or backbone)
    expected = []
    with torch.no_grad():
        states = stage(pack_rows(rows, {"kind": 0}, torch.device("cpu")), None, None)
        ours = stage.vocabulary.logits(states)
        for row in rows:
            text = torch.tensor(row.text[None, :-1], dtype=torch.int64)
            if row.source is None:
                expected.append(model(text).logits[0])
            else:
                source = torch.tensor(row.source[None], dtype=torch.int64)
                expected.append(model(source, decoder_input_ids=text).logits[0])
    assert relative_error(ours, torch.cat(expected)) < TOLERANCE


def assert_loss_and_gradient_equal_peft(folder, backbone):
    # PEFT can put virtual tokens only at the very start, so there is no BOS before them.
    changes = {"model.data.add_bos": False, "model.matmul": "auto"}
    plan, tuner = make_tuner(make_config(folder, backbone, changes))
    rows = plan.training_rows
    loss, gradient = loss_and_gradient(tuner, rows)

    peer, prompt = with_prompt(load_reference(backbone), tuner.table.finished()["kind"])
    expected = peer(**padded_batch(rows)).loss
    expected.backward()
    assert abs(loss / expected.item() - 1) < TOLERANCE
    assert relative_error(gradient, prompt.grad) < TOLERANCE
