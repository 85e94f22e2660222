import pytest

from megatron_ptune.parallel.slurm import rank_environment

STEP = {
    "SLURM_JOB_ID": "4100",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "20",
    "SLURM_STEP_TASKS_PER_NODE": "8(x2),4",
    "SLURM_STEP_NODELIST": "gpu[07-08],big3",
    "SLURM_NODEID": "2",
    "SLURM_PROCID": "17",
    "SLURM_LOCALID": "1",
}


def test_a_task_finds_its_rank_and_its_nodes_size():
    found = rank_environment(STEP | {"RANK": "17"})
    keys = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    assert [found[key] for key in keys] == ["17", "20", "1", "4"]
    assert rank_environment(STEP | {"SLURM_NODEID": "1"})["LOCAL_WORLD_SIZE"] == "8"


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("gpu[07-08],big3", "gpu07"), ("a,b[1-2]", "a"), ("r[2,5]-n[010-012].x", "r2-n010.x")],
)
def test_ranks_meet_on_the_first_node(nodes, first):
    assert rank_environment(STEP | {"SLURM_STEP_NODELIST": nodes})["MASTER_ADDR"] == first


def test_neighbouring_jobs_and_steps_get_other_ports_and_the_users_wins():
    others = ({}, {"SLURM_JOB_ID": "4101"}, {"SLURM_STEP_ID": "1"})
    assert len({rank_environment(STEP | other)["MASTER_PORT"] for other in others}) == 3
    assert rank_environment(STEP | {"MASTER_PORT": "5"})["MASTER_PORT"] == "5"


@pytest.mark.parametrize(
    "given",
    [
        STEP | {"LOCAL_WORLD_SIZE": "3"},
        STEP | {"SLURM_PTY_PORT": "1"},
        STEP | {"SLURM_STEP_NUM_TASKS": "1"},
        {"SLURM_NTASKS": "8"},
    ],
)
def test_other_processes_are_left_alone(given):
    assert rank_environment(given) == {}
