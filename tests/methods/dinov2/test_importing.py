"""The files of the DINOv2 authors' program, against their network written out with its own tensor names."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support.processes import ROOT
from support.scripts import module_of
from torch.testing import assert_close

import ssl_models
from ssl_models.evaluation.backbone import open_backbone_with_preprocessing
from ssl_models.evaluation.network_config import NetworkConfig

WIDTH = 384
HEADS = 6
DEPTH = 2
PATCH = 14
GRID = 3


def their_tensors(registers=0, gated=False, plain=False):
    """A `plain` one has neither LayerScale nor a bias for query, key and value."""
    shapes = {"cls_token": (1, 1, WIDTH), "pos_embed": (1, 1 + GRID**2, WIDTH), "mask_token": (1, WIDTH)}
    if registers:
        shapes["register_tokens"] = (1, registers, WIDTH)
    layers = {"patch_embed.proj": (WIDTH, 3, PATCH, PATCH), "norm": (WIDTH,)}
    block = {"norm1": (WIDTH,), "attn.qkv": (3 * WIDTH, WIDTH), "attn.proj": (WIDTH, WIDTH), "norm2": (WIDTH,)}
    if gated:
        block |= {"mlp.w12": (2048, WIDTH), "mlp.w3": (WIDTH, 1024)}
    else:
        block |= {"mlp.fc1": (4 * WIDTH, WIDTH), "mlp.fc2": (WIDTH, 4 * WIDTH)}
    for number in range(DEPTH):
        layers |= {f"blocks.{number}.{name}": shape for name, shape in block.items()}
        shapes |= {f"blocks.{number}.ls{branch}.gamma": (WIDTH,) for branch in (1, 2)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    generator = torch.manual_seed(0)
    return {
        name: torch.randn(shape, generator=generator) * (0.05 if len(shape) in (2, 4) else 1)
        for name, shape in shapes.items()
        if not (plain and name.endswith(("gamma", "qkv.bias")))
    }


def their_features(tensors, images):
    def layer(name):
        return tensors[f"{name}.weight"], tensors.get(f"{name}.bias")

    def norm(name, x):
        return F.layer_norm(x, (WIDTH,), *layer(name), eps=1e-6)

    registers = tensors.get("register_tokens", torch.zeros(1, 0, WIDTH))
    patches = F.conv2d(images, *layer("patch_embed.proj"), stride=PATCH)
    positions = tensors["pos_embed"][:, 1:].mT.unflatten(2, (GRID, GRID))
    positions = F.interpolate(positions, patches.shape[2:], mode="bicubic", antialias="register_tokens" in tensors)
    class_token = tensors["cls_token"] + tensors["pos_embed"][:, :1]
    x = torch.cat([class_token, registers, (patches + positions).flatten(2).mT], dim=1)
    for block in (f"blocks.{number}" for number in range(DEPTH)):
        qkv = F.linear(norm(f"{block}.norm1", x), *layer(f"{block}.attn.qkv"))
        attended = F.scaled_dot_product_attention(*qkv.unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4))
        branch = F.linear(attended.transpose(1, 2).flatten(2), *layer(f"{block}.attn.proj"))
        x = x + tensors.get(f"{block}.ls1.gamma", 1) * branch
        normed = norm(f"{block}.norm2", x)
        if f"{block}.mlp.w12.weight" in tensors:
            gate, value = F.linear(normed, *layer(f"{block}.mlp.w12")).chunk(2, dim=2)
            branch = F.linear(F.silu(gate) * value, *layer(f"{block}.mlp.w3"))
        else:
            branch = F.linear(F.gelu(F.linear(normed, *layer(f"{block}.mlp.fc1"))), *layer(f"{block}.mlp.fc2"))
        x = x + tensors.get(f"{block}.ls2.gamma", 1) * branch
    return norm("norm", x)[:, 0]


def as_teacher_checkpoint(tensors):
    """Each block is a chunk of its own."""
    chunked = {
        f"blocks.{name.split('.')[1]}{name.removeprefix('blocks')}" if name.startswith("blocks.") else name: tensor
        for name, tensor in tensors.items()
    }
    teacher = {f"backbone.{name}": tensor for name, tensor in chunked.items()}
    return {"teacher": teacher | {"dino_head.mlp.0.weight": torch.ones(8, WIDTH)}}


def import_file(content, folder):
    torch.save(content, folder / "dinov2.pth")
    script = module_of(ROOT / "scripts" / "import_checkpoint.py")
    script.main(script.ImportConfig(file=str(folder / "dinov2.pth"), output_dir=str(folder / "out")))
    return folder / "out"


@pytest.mark.parametrize(
    ("layout", "form"),
    [
        (dict, {}),
        (dict, {"registers": 4}),
        (as_teacher_checkpoint, {"registers": 1, "gated": True}),
        (as_teacher_checkpoint, {"plain": True}),
    ],
    ids=["released", "released with registers", "a gated teacher", "a plain teacher"],
)
def test_an_import_gives_their_features_at_its_own_size_and_at_another(tmp_path, layout, form):
    tensors = their_tensors(**form)
    folder = import_file(layout(tensors), tmp_path)
    smaller = open_backbone_with_preprocessing(
        NetworkConfig(weights=str(folder / "backbone"), image_size=2 * PATCH)
    ).backbone.eval()
    for network, side in [(ssl_models.load(folder), GRID * PATCH), (smaller, 2 * PATCH)]:
        images = torch.randn(1, 3, side, side)
        assert_close(network(images), their_features(tensors, images), rtol=1e-3, atol=1e-3)
    assert torch.equal(load_file(folder / "model.safetensors")["mask_token.0"], tensors["mask_token"][0])
    assert str(tmp_path).encode() not in (folder / "model.safetensors").read_bytes()


def test_a_file_with_more_or_less_than_their_network_is_refused(tmp_path):
    tensors = their_tensors()
    with pytest.raises(ssl_models.UserError, match=r"such as blocks\.0\.attn\.lora"):
        import_file(tensors | {"blocks.0.attn.lora": torch.ones(4)}, tmp_path)
    del tensors["blocks.1.ls2.gamma"]
    with pytest.raises(ssl_models.UserError, match=r"blocks\.1\.ls2\.gamma is missing"):
        import_file(tensors, tmp_path)
