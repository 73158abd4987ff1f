"""The IPC-Dehaze authors' checkpoint files, read into our model. Their tensor names are only here."""

import io
import re

import torch
from torch import Tensor

from unhaze.errors import ModelError
from unhaze.models.ipc.config import IPCConfig
from unhaze.models.ipc.model import IPCDehaze
from unhaze.models.weights import check_tensors
from unhaze.storage import Location

# Applied in order to one of our names, these give theirs.
_RENAMES = [
    (r"^vqgan\.encoder\.stem", "vqgan.multiscale_encoder.in_conv"),
    (r"^vqgan\.encoder\.to_latent", "vqgan.before_quant"),
    (r"^vqgan\.encoder", "vqgan.multiscale_encoder"),
    (r"^vqgan\.codebook", "vqgan.quantize.embedding"),
    (r"^vqgan\.decoder\.from_latent", "vqgan.after_quant.conv"),
    (r"^vqgan\.decoder\.to_pixels", "vqgan.out_conv"),
    (r"^vqgan\.decoder\.blocks\.(\d)", r"vqgan.decoder_group.\1.block"),
    (r"^fusions\.0", "fuse_convs_dict.64"),
    (r"^fusions\.1", "fuse_convs_dict.128"),
    (r"\.merge\.", ".encode_enc.branch."),
    (r"\.mix\.", ".encode_enc.conv_res."),
    (r"\.branch\.([03])\.", r".conv.\1.norm."),
    (r"\.branch\.", ".conv."),
    (r"transformer\.groups\.(\d)\.blocks", r"swin_blks.\1.residual_group.blocks"),
    (r"transformer\.groups", "swin_blks"),
    (r"transformer\.norm", "norm_out"),
    (r"attention_norm", "norm1"),
    (r"mlp_norm", "norm2"),
    (r"\.qkv", ".attn.qkv"),
    (r"\.project", ".attn.proj"),
    (r"\.position_bias", ".attn.relative_position_bias_table"),
    (r"\.mlp\.0", ".mlp.fc1"),
    (r"\.mlp\.2", ".mlp.fc2"),
    (r"to_logits?", "idx_pred_layer.0"),
    (r"^predictor\.", "transformer."),
    (r"^critic\.embed", "tok_emb"),
    (r"^critic\.", ""),
]
# Buffers that follow from the window size.
_DERIVED = ("relative_position_index", "attn_mask")


def convert_checkpoints(predictor: Location, critic: Location) -> IPCDehaze:
    """The `paper` model with the weights of both files."""
    model = IPCDehaze(IPCConfig())
    state = model.state_dict()
    critic_names = [name for name in state if name.startswith("critic.")]
    other_names = [name for name in state if not name.startswith("critic.")]
    for file, names in [(predictor, other_names), (critic, critic_names)]:
        tensors = _read(file)
        check_tensors(tensors, {_translate_tensor_name(name): state[name] for name in names}, str(file))
        state.update({name: tensors[_translate_tensor_name(name)] for name in names})
    model.load_state_dict(state)
    return model.eval()


def _translate_tensor_name(name: str) -> str:
    for ours, theirs in _RENAMES:
        name = re.sub(ours, theirs, name)
    return name


def _read(file: Location) -> dict[str, Tensor]:
    content = io.BytesIO(file.read())
    try:
        tensors = torch.load(content, map_location="cpu", weights_only=True)["params"]
        return {name: tensor for name, tensor in tensors.items() if not name.endswith(_DERIVED)}
    except Exception as error:  # a foreign file can fail in any way
        raise ModelError(f"{file} is not a PyTorch checkpoint with tensors under 'params'") from error
