"""The command line under torchrun, with each rank saving what it holds after each stage."""

import sys

import torch

from unhaze.cli import main
from unhaze.training import job, ranks

folder, train = sys.argv[1], job.train


def train_and_save(name, trainer, *rest):
    train(name, trainer, *rest)
    torch.save(trainer.stage.state_dict(), f"{folder}/{name}-{ranks.get_rank()}.pt")


job.train = train_and_save
main(sys.argv[2:])
