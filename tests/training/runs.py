"""What the tests of whole training runs share."""

import torch

from unhaze.models.weights import StoredModel
from unhaze.platform.tracking import create_client
from unhaze.storage import Location

STAGES = ("vqgan", "predictor", "critic")

EVERY_LOSS = {
    "networks.pretrained": False,
    "networks.discriminator_width": 4,
    "vqgan.losses.semantic": 0.1,
    **{f"{stage}.losses.{loss}": 0.1 for stage in STAGES[:2] for loss in ("perceptual", "adversarial")},
    **{f"{stage}.adversarial_from": 1 for stage in STAGES[:2]},
}


def steps(count):
    return {f"{stage}.steps": count for stage in STAGES}


def tiny(data, out, changes=None):
    """The options of `unhaze train FAMILY` for the tiny preset."""
    settings = [part for key, value in (changes or {}).items() for part in ("--set", f"{key}={value}")]
    return ["--preset", "tiny", "--data", str(data), "--out", str(out), *settings]


def read_run_model(folder):
    return StoredModel.read(Location.parse(folder) / "model")


def load_last_checkpoint(out, stage):
    return torch.load(max((out / "stages" / stage / "checkpoints").iterdir()))


def get_runs_by_stage(uri):
    """The runs of the store's only training run. It fails if a stage has two."""
    client = create_client(uri)
    runs = client.search_runs([client.get_experiment_by_name("unhaze").experiment_id])
    by_stage = {run.data.tags["unhaze.stage"]: run for run in runs}
    assert len(by_stage) == len(runs)
    return by_stage


def assert_one_finished_run_a_stage(uri):
    runs = get_runs_by_stage(uri)
    assert {stage: run.info.status for stage, run in runs.items()} == dict.fromkeys(
        ("recipe", *STAGES), "FINISHED"
    )
    for stage in STAGES:
        assert runs[stage].data.tags["mlflow.parentRunId"] == runs["recipe"].info.run_id
        logged = [
            point.step for point in create_client(uri).get_metric_history(runs[stage].info.run_id, "loss")
        ]
        assert len(logged) == len(set(logged))
    return runs
