import gc
import sys

import pytest
import torch

from megatron_ptune.kernels.agreement import outcome, require_agreement
from megatron_ptune.model.graphs.cuda_graph import Graph, warm_up
from tests.support.devices import GPU, ON_GPU, needs_gpu
from tests.support.processes import RUN_MODULE, run
from tests.support.runs import make_config, write_config

pytestmark = needs_gpu


def test_a_graph_outlives_another_of_its_stream():
    # Few rows and a long sum, for which cuBLAS uses its workspace.
    weight = torch.randn(16384, 256, device=GPU, dtype=torch.bfloat16)
    inputs = torch.randn(8, 16384, device=GPU, dtype=torch.bfloat16)

    def function(rows):
        return (rows @ weight / 1024).float()

    expected = warm_up(lambda: outcome(function, inputs), inputs.device)
    kept, dropped = (Graph(function, [inputs], None) for _ in range(2))
    del dropped
    torch.cuda.empty_cache()
    require_agreement("a replay", outcome(kept, inputs), expected)


def test_an_error_that_leaves_the_capture_whole_is_raised_as_it_is():
    inputs, stream = torch.ones(4, device=GPU), torch.cuda.current_stream()
    with pytest.raises(ZeroDivisionError):
        Graph(lambda x: 2 * x * (1 / 0), [inputs], None)
    assert torch.cuda.current_stream() == stream
    assert gc.isenabled()
    assert inputs.uniform_().sum().item() > 0


def test_no_old_graph_is_collected_during_a_capture():
    inputs = torch.ones(4, device=GPU)
    cycles = [[Graph(torch.sin, [inputs], None)]]
    cycles[0].append(cycles[0])

    def function(x):
        cycles.clear()
        assert not gc.isenabled()
        return x.cos()

    expected = outcome(torch.cos, inputs)
    require_agreement("a replay", outcome(Graph(function, [inputs], None), inputs), expected)


def test_a_spoilt_capture_stops_the_run_with_advice(tiny, tmp_path):
    """In a process of its own, since none can use the GPU after that."""
    config = write_config(tmp_path, make_config(tmp_path, tiny("gpt2"), ON_GPU))
    program = [sys.executable, *RUN_MODULE, "tests.support.waiting_stage"]
    result = run([*program, "train", "--config", config])
    assert result.returncode == 1
    assert "model.cuda_graphs=false" in result.stderr
    assert "Traceback" not in result.stderr
    assert "goes on" not in result.stderr
