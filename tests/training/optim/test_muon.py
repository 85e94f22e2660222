import pytest
import torch

from megatron_ptune.training.optim.muon import Muon


def muon(parameters, weight_decay=0.0):
    return Muon([{"params": parameters}], lr=0.1, momentum=0.9, weight_decay=weight_decay)


def drawn(shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def stepped(optimizer, parameter, gradient):
    before, parameter.grad = parameter.detach().clone(), gradient
    optimizer.step()
    return parameter.detach() - before


@pytest.mark.parametrize("shape", [(5, 24), (24, 5)])
def test_steps_equal_pytorchs_muon(shape):
    ours, theirs = (drawn(shape).requires_grad_() for _ in range(2))
    # PyTorch scales its update to a fifth of ours, and computes it in bfloat16.
    reference = torch.optim.Muon([theirs], 0.5, 0.02, 0.9, adjust_lr_fn="match_rms_adamw")
    optimizer = muon([ours], weight_decay=0.1)
    for step in range(1, 5):
        gradient = 3**step * drawn(shape, step)
        found, expected = stepped(optimizer, ours, gradient), stepped(reference, theirs, gradient)
        assert (found - expected).norm() < 0.05 * expected.norm()


def test_each_head_of_each_layer_is_a_matrix_of_its_own():
    layers = [drawn((4, 2, 3, 8), seed).requires_grad_() for seed in (0, 1)]
    head = layers[1].detach()[:, 1, 2].clone().requires_grad_()
    together, alone = muon(layers), muon([head])
    for step in range(3):
        layers[0].grad, gradient = 100 * drawn((4, 2, 3, 8), step), drawn((4, 2, 3, 8), 9 + step)
        found = stepped(together, layers[1], gradient)[:, 1, 2]
        torch.testing.assert_close(found, stepped(alone, head, gradient[:, 1, 2]))


def test_a_task_without_rows_rests():
    rested, busy = (drawn((4, 8)).requires_grad_() for _ in range(2))
    for parameter, idle_steps in ((rested, 5), (busy, 0)):
        optimizer = muon([parameter])
        for seed in (1, 2):
            stepped(optimizer, parameter, drawn((4, 8), seed))
            for _ in range(idle_steps):
                stepped(optimizer, parameter, torch.zeros(4, 8))
    assert torch.equal(rested, busy)


def test_the_gradients_size_does_not_matter():
    parameters = [drawn((4, 8)).requires_grad_() for _ in range(2)]
    tiny, usual = (
        stepped(muon([x]), x, size * drawn((4, 8), 1))
        for x, size in zip(parameters, (1e-25, 1), strict=True)
    )
    torch.testing.assert_close(tiny, usual)
