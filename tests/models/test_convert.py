import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.support import require_shared_file, run_cli
from unhaze.errors import ModelError
from unhaze.models.base import Decoding
from unhaze.models.ipc.convert import convert_checkpoints
from unhaze.models.registry import load_model
from unhaze.storage import Location


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(
        [sys.executable, require_shared_file("ipc-checkpoint/make_checkpoints.py"), folder], check=True
    )
    return folder


@torch.no_grad()
def test_converted_model_computes_what_the_authors_code_does(release, tmp_path):
    assert run_cli("convert", release / "predictor.pth", release / "critic.pth", "-o", tmp_path) == 0
    model = load_model(tmp_path)
    expected = np.load(require_shared_file("ipc-checkpoint/expected.npz"))
    image = torch.from_numpy(expected["image"]).permute(2, 0, 1)[None] / 255

    latent, _ = model.vqgan.encoder(image)
    logits = model.predictor(latent)
    found = {
        "latent": latent[:, :16],
        "logits": logits[..., :16],
        "codes": logits.argmax(-1),
        "critic": model.critic(logits.argmax(-1)),
        "output": model(image, Decoding(steps=1, temperature=0)).decoded,
    }
    for name, values in found.items():
        np.testing.assert_allclose(
            values.reshape(expected[name].shape), expected[name], atol=1e-3, err_msg=name
        )
    assert model.config.decoding == Decoding(steps=8, temperature=1, render="decode")
    assert model.size_multiple == 32


def test_faulty_tensors_are_refused_by_name(release, tmp_path):
    tensors = torch.load(release / "critic.pth")["params"]
    del tensors["norm_out.bias"]
    tensors |= {"stray.weight": torch.zeros(1), "tok_emb.weight": torch.zeros(3, 4)}
    torch.save({"params": tensors}, tmp_path / "critic.pth")
    with pytest.raises(ModelError) as refusal:
        convert_checkpoints(
            Location.parse(release / "predictor.pth"), Location.parse(tmp_path / "critic.pth")
        )
    assert "norm_out.bias is missing" in str(refusal.value)
    assert "stray.weight is not expected" in str(refusal.value)
    assert "tok_emb.weight has shape (3, 4), not (1024, 256)" in str(refusal.value)


def test_a_file_that_is_no_checkpoint_is_refused(tmp_path, capsys):
    (tmp_path / "a.pth").write_text("hello")
    assert run_cli("convert", tmp_path / "a.pth", tmp_path / "a.pth", "-o", tmp_path / "out") == 2
    assert "is not a PyTorch checkpoint" in capsys.readouterr().err
