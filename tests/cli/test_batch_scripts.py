"""What the batch scripts ask of Slurm. tests/slurm runs them on the real one."""

import os

import pytest

from tests.support.processes import ROOT, run


@pytest.mark.parametrize("name", ["one_node", "many_nodes", "container", "predict"])
def test_a_script_asks_for_cores_and_memory(name):
    lines = (ROOT / "launch" / f"{name}.sbatch").read_text().splitlines()
    asked = {line.split()[1].partition("=")[0] for line in lines if line.startswith("#SBATCH")}
    assert {"--cpus-per-task", "--mem"} <= asked


@pytest.mark.parametrize("is_a_file", [True, False])
def test_pyxis_is_given_an_image_file_by_its_path(tmp_path, is_a_file):
    (tmp_path / "srun").write_text('#!/bin/sh\necho "$SRUN_CPUS_PER_TASK" "$1"\n')
    (tmp_path / "srun").chmod(0o755)
    if is_a_file:
        (tmp_path / "ptune.sqsh").touch()
    given = {"IMAGE": "ptune.sqsh", "HF_HOME": str(tmp_path), "SLURM_CPUS_PER_TASK": "8"}
    given["PATH"] = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    result = run(["bash", ROOT / "launch/container.sbatch", "config.yaml"], env=given, cwd=tmp_path)
    image = tmp_path.resolve() / "ptune.sqsh" if is_a_file else "ptune.sqsh"
    assert result.stdout == f"8 --container-image={image}\n"
