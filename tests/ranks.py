"""Running the CLI on two ranks, which start as they do under torchrun."""

import multiprocessing
import os
import sys

import torch
from lightning.pytorch.utilities import rank_zero_only
from ports import find_free_port

from inrole.cli import main

TIMEOUT_SECONDS = 300
# Importing takes a rank longer than its run. The fork server imports once, and runs no tensor operation.
PRELOADED_MODULES = ["inrole.cli.lightning_cli", "transformers.models.gpt2.modeling_gpt2"]


def run_rank(rank, environment, args):
    os.environ.clear()
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    rank_zero_only.rank = rank  # Lightning read it from the fork server's environment
    sys.argv = ["inrole", *args]
    torch.set_num_threads(1)
    main()


def run_on_two_ranks(*args):
    """Run `inrole *args`, whose `args` select a strategy and two devices, and assert that both ranks succeed."""
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port()), "WORLD_SIZE": "2"}
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES, on_error="fail")
    processes = [context.Process(target=run_rank, args=(rank, environment, args)) for rank in (0, 1)]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(TIMEOUT_SECONDS)
        assert [process.exitcode for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
