"""Running one stage, from its starting weights to its saved model."""

from dataclasses import dataclass

import torch

from unhaze.data.corpus import Example, split_examples
from unhaze.data.sampler import Sampler
from unhaze.models.registry import load_dehazing_model, load_model, save_model
from unhaze.storage import Location
from unhaze.training import ranks
from unhaze.training.checkpoints import Checkpoints
from unhaze.training.loop import Trainer, train
from unhaze.training.recipe import Recipe
from unhaze.training.reporter import Reporter
from unhaze.training.stages.base import Stage
from unhaze.training.stages.critic import CriticStage
from unhaze.training.stages.depth import DepthStage
from unhaze.training.stages.predictor import PredictorStage
from unhaze.training.stages.prompt import PromptStage
from unhaze.training.stages.vqgan import VQGANStage
from unhaze.training.starting import build_starting_model

STAGES: dict[str, type[Stage]] = {
    "vqgan": VQGANStage,
    "predictor": PredictorStage,
    "critic": CriticStage,
    "prompt": PromptStage,
    "depth": DepthStage,
}


@dataclass(frozen=True)
class StageJob:
    """All that a worker needs. It is the same on every rank."""

    name: str
    recipe: Recipe
    examples: list[Example]
    directory: Location
    """Where the stage keeps `checkpoints/` and leaves `model/`."""
    start: Location | None = None
    """The model whose weights it starts from."""
    codes_from: Location | None = None
    """The model whose encoder defines the true codes, if that is not `start`."""

    @property
    def result(self) -> Location:
        return self.directory / "model"


def build_stage(job: StageJob) -> Stage:
    torch.manual_seed(job.recipe.seed)
    model = build_starting_model(job.recipe, load_model(job.start) if job.start else None)
    stage = STAGES[job.name](model, job.recipe, job.recipe.stages[job.name])
    if job.codes_from and stage.clear_encoder:
        source = load_dehazing_model(job.codes_from)
        stage.clear_encoder.load_state_dict((source.frozen_encoder or source.vqgan.encoder).state_dict())
    return stage


def run_stage(job: StageJob, device: torch.device, reporter: Reporter) -> None:
    """Train, resuming if a checkpoint exists, and write the model. Every rank calls this."""
    recipe = job.recipe
    ranks.check_batch_divides(recipe.stages[job.name], ranks.get_world_size())
    stage = build_stage(job)
    examples = [example for example in job.examples if stage.accepts_example(example)]
    sampler, held_out = (
        Sampler(part, recipe.data, recipe.seed, reporter.on_warning, recipe.run.cache_gib * 2**30)
        for part in split_examples(examples, recipe.data.held_out_share)
    )
    trainer = Trainer(stage, device)
    checkpoints = Checkpoints(job.directory / "checkpoints", recipe.run.keep_checkpoints)
    train(job.name, trainer, sampler, held_out, checkpoints, reporter)
    if ranks.get_rank() == 0:
        save_model(trainer.stage.model, job.result)
        reporter.on_stage_end()
    ranks.barrier()
