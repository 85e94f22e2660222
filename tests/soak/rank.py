"""A rank of `ptune`, forked after the slow imports, that meets a fault in a chosen phase."""

import os

import torch._dynamo  # noqa: F401 (an optimiser's first step would import it)

from megatron_ptune.cli import main
from megatron_ptune.training import run  # noqa: F401
from megatron_ptune.training.checkpointer import Checkpointer
from megatron_ptune.training.train_step import TrainStep
from megatron_ptune.training.validator import Validator

_TURNS = 3


def run_rank(arguments, environment, fault, files):
    os.environ.update(environment)
    os.dup2(os.open(files.log, os.O_WRONLY | os.O_APPEND), 2)
    if fault is not None:
        _arm(fault, files)
    main(arguments)


def _arm(fault, files):
    def strike():
        files.struck.touch()
        fault.inject(os.getpid(), files.filler)

    turn = int(fault.when * _TURNS)
    if fault.phase == "step":
        _before(TrainStep, "_local_squared_norm", turn, strike)  # between backward and update
    elif fault.phase == "validation":
        _before(Validator, "validate", turn, strike)
    elif fault.target > 0:
        _before(Checkpointer, "save", turn, strike)
    else:  # the writer, between any two of a checkpoint's files
        sync = int(fault.when * 1000) % 20
        _before(Checkpointer, "save", turn, lambda: _before(os, "fsync", sync, strike))


def _before(owner, name, turn, action):
    original, calls = getattr(owner, name), iter(range(10**9))

    def counted(*arguments, **options):
        if next(calls) == turn:
            action()
        return original(*arguments, **options)

    setattr(owner, name, counted)
