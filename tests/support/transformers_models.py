"""Small random networks, as transformers saves them."""

import torch
import transformers as hf

VIT = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
DINO = {**VIT, "image_size": 96}
CROP = {"size": {"shortest_edge": 64}, "crop_size": {"height": 56, "width": 56}}
SMALL = {
    "vit": lambda: (
        hf.ViTForImageClassification(hf.ViTConfig(**VIT, intermediate_size=48, image_size=64)),
        hf.ViTImageProcessor(size={"height": 64, "width": 64}),
    ),
    "dinov2": lambda: (hf.Dinov2Model(hf.Dinov2Config(**DINO)), hf.BitImageProcessor(**CROP)),
    "gated": lambda: (hf.Dinov2Model(hf.Dinov2Config(**DINO, use_swiglu_ffn=True)), hf.BitImageProcessor(**CROP)),
    "registers": lambda: (
        hf.Dinov2WithRegistersModel(hf.Dinov2WithRegistersConfig(**DINO, num_register_tokens=2)),
        hf.BitImageProcessor(**CROP),
    ),
    "swin": lambda: (
        hf.SwinForImageClassification(hf.SwinConfig(embed_dim=8, depths=[2, 1, 1, 1], num_heads=[1, 2, 2, 4])),
        hf.ViTImageProcessor(),
    ),
    "resnet": lambda: (
        hf.ResNetModel(hf.ResNetConfig(depths=[1, 1, 2, 1], hidden_sizes=[32, 32, 64, 64])),
        hf.ConvNextImageProcessor(size={"shortest_edge": 56}, crop_pct=0.875),
    ),
    "convnext": lambda: (
        hf.ConvNextModel(hf.ConvNextConfig(depths=[1, 1, 2, 1], hidden_sizes=[8, 8, 16, 16])),
        hf.ConvNextImageProcessor(size={"shortest_edge": 56}, crop_pct=0.875),
    ),
}


def save_transformers(kind, folder):
    torch.manual_seed(0)
    model, processor = SMALL[kind]()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder), processor.save_pretrained(folder)
    return folder
