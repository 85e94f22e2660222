import copy

import torch
import transformers

from tests.support.runs import make_config, make_train_step


def test_adafactor_equals_transformers(tiny, tmp_path):
    changes = {
        "model.virtual_prompt_style": "p-tuning",
        "model.optim": {"name": "adafactor", "lr": 0.01, "weight_decay": 0.1},
    }
    _, train_step = make_train_step(make_config(tmp_path, tiny("gpt2"), changes))
    ours = list(train_step.table.parameters())
    theirs = copy.deepcopy(ours)
    reference = transformers.Adafactor(
        theirs, lr=0.01, weight_decay=0.1, relative_step=False, scale_parameter=False
    )
    generator = torch.Generator().manual_seed(0)
    for step in range(5):
        for parameter, other in zip(ours, theirs, strict=True):
            parameter.grad = 3**step * torch.randn(parameter.shape, generator=generator)
            other.grad = parameter.grad.clone()
        train_step.optimizer.step()
        reference.step()
    torch.testing.assert_close(ours, theirs)
