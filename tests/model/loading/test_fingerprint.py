import torch

from megatron_ptune.model.loading.fingerprint import Fingerprint
from megatron_ptune.parallel.group import Group


def digest(values):
    fingerprint = Fingerprint(torch.device("cpu"))
    fingerprint.add("weight", "weight", tuple(map(slice, [0] * values.dim(), values.shape)), values)
    return fingerprint.combined(Group.alone())


def test_bf16_weights_have_the_fingerprint_of_their_float32_values():
    weight = torch.randn(1100, 70, generator=torch.Generator().manual_seed(0)).bfloat16()
    for values in (weight, weight[:, 5:40], weight.T, weight[0]):
        assert digest(values) == digest(values.float()) != digest(-values)
