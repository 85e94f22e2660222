"""Two torchrun nodes on the loopback interface, which share no cache and no run folder."""

import os
import socket
import sys
from contextlib import ExitStack

import pytest

from megatron_ptune import train
from tests.support.devices import GPUS, on_device, visible_gpus
from tests.support.processes import started
from tests.support.runs import make_config, read_metrics, run_folder, write_config


@pytest.mark.nightly
def test_two_nodes_give_the_answer_of_one_process(tiny, tmp_path):
    alone = make_config(tmp_path / "alone", tiny("t5"), on_device(2))
    config = make_config(
        tmp_path, tiny("t5"), on_device(2) | {"model.pipeline_model_parallel_size": 2}
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    program = ["launch/pretune.py", "--config", write_config(tmp_path, config)]
    folders = [run_folder(config), tmp_path / "elsewhere"]
    with ExitStack() as stack:
        nodes = []
        for node, folder in enumerate(folders):
            command = [*launcher, f"--node-rank={node}", *program]
            command.append(f"exp_manager.explicit_log_dir={folder}")
            environment = os.environ | {"PTUNE_CACHE": str(tmp_path / f"cache-{node}")}
            if GPUS > 1:
                environment["CUDA_VISIBLE_DEVICES"] = visible_gpus()[node]
            nodes.append(stack.enter_context(started(command, env=environment)))
        assert [node.wait(timeout=180) for node in nodes] == [0, 0]
    train(alone)
    for key in ("train_loss", "val_loss"):
        assert read_metrics(config, key) == pytest.approx(read_metrics(alone, key), rel=1e-4)
    assert [len(list(tmp_path.glob(f"cache-{node}/*.tokens"))) for node in (0, 1)] == [2, 2]
    assert not folders[1].exists()
