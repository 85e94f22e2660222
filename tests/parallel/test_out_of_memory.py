import pytest
import torch

from megatron_ptune.parallel.failures import Failure


def test_running_out_of_memory_names_the_settings_to_change():
    with pytest.raises(RuntimeError) as on_cpu:
        torch.empty(2**60, dtype=torch.uint8)
    for error in (on_cpu.value, torch.OutOfMemoryError("CUDA out of memory. Tried to allocate")):
        message = Failure.of(error).message
        assert "model.micro_batch_size" in message
        assert "Traceback" not in message
