"""A rank's line to the launcher's store."""

import socket

import pytest
from torch.distributed import TCPStore

from megatron_ptune.parallel.failures import Failure
from megatron_ptune.parallel.reporting import Reporter


@pytest.fixture
def stores(monkeypatch):
    """torchrun's store, in a list so that a test can end it."""
    stores = [TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)]
    given = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(stores[0].port), "RANK": "0"}
    given |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "0"}
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    return stores


def test_a_restart_that_torchrun_does_not_count_sees_no_earlier_failure(stores):
    Reporter().post(Failure("before the restart"))
    first, second = Reporter(), Reporter()
    assert first.first_failure() is None
    for rank in (first, second):
        rank.name_attempt("agreed")
    assert first.first_failure() is None
    second.post(Failure("after it"))
    assert first.first_failure() == Failure("after it")


def test_only_a_refused_connection_is_the_launchers_end(stores):
    rank = Reporter()
    rank.first_failure()
    rank._probe.shutdown(socket.SHUT_RDWR)  # as a firewall may, to an idle one
    rank.first_failure()
    assert not rank.launcher_has_ended()
    stores.clear()
    rank.first_failure()
    assert rank.launcher_has_ended()
