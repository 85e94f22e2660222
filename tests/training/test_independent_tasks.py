"""Tasks that share a run learn as they would alone."""

import pytest
import torch

from tests.support.runs import DEEP, DEEP_TASKS, LORA, make_config, make_train_step


@pytest.mark.parametrize("method", [LORA, DEEP], ids=["adamw", "muon"])
def test_another_tasks_rows_neither_scale_nor_clip_nor_move_a_task(tiny, tmp_path, method):
    config = make_config(
        tmp_path, tiny("gpt2"), method | {"trainer.gradient_clip_val": 0.5}, DEEP_TASKS
    )
    (plan, mixed), (_, alone) = make_train_step(config), make_train_step(config)
    kinds, echoes = (list(plan.data.training.of(x).rows) for x in ("kind", "echo"))
    batches = [(kinds[:2], echoes), ([], echoes[:1]), (kinds[2:], echoes[:1]), (kinds[:1], [])]
    for step, (own, others) in enumerate(batches, 1):
        result = mixed.run([*own, *others], step, 0.01)
        if own:
            expected = alone.run(own, step, 0.01)
            assert result.task_norms[0] == pytest.approx(expected.grad_norm, rel=1e-3)
    ours, theirs = (x.table.current_parts()["kind"] for x in (mixed, alone))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-3)
