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


TOWER = {**VIT, "intermediate_size": 48, "image_size": 32}
TEXT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8, "vocab_size": 9}
TEXT |= {"bos_token_id": 0, "eos_token_id": 1}
SQUARE = {"size": {"height": 32, "width": 32}}
DETECTOR = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
MAE_DECODER = {"decoder_hidden_size": 16, "decoder_num_hidden_layers": 1, "decoder_intermediate_size": 8}


def _detr(backbone_config):
    model = hf.DetrForObjectDetection(hf.DetrConfig(**DETECTOR, backbone_config=backbone_config))
    return model, hf.DetrImageProcessor(size={"shortest_edge": 32, "longest_edge": 64})


TOWERS = {
    "clip": lambda: (
        hf.CLIPModel(hf.CLIPConfig(vision_config=TOWER, text_config=TEXT)),
        hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}),
    ),
    "siglip": lambda: (
        hf.SiglipModel(hf.SiglipConfig(vision_config=TOWER, text_config=TEXT)),
        hf.SiglipImageProcessor(**SQUARE),
    ),
    "dinov3": lambda: (
        hf.DINOv3ViTModel(hf.DINOv3ViTConfig(**TOWER, num_register_tokens=2)),
        hf.DINOv3ViTImageProcessor(**SQUARE),
    ),
    "mae": lambda: (hf.ViTMAEForPreTraining(hf.ViTMAEConfig(**TOWER, **MAE_DECODER)), hf.ViTImageProcessor(**SQUARE)),
    "convnextv2": lambda: (
        hf.ConvNextV2ForImageClassification(hf.ConvNextV2Config(depths=[1, 1, 2, 1], hidden_sizes=[8, 8, 16, 16])),
        hf.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=1.0),
    ),
    "deit": lambda: (
        hf.DeiTForImageClassification(hf.DeiTConfig(**TOWER)),
        hf.DeiTImageProcessor(**SQUARE, do_center_crop=False),
    ),
    "detr": lambda: _detr(hf.ResNetConfig(depths=[1] * 4, hidden_sizes=[8, 8, 16, 16], out_features=["stage4"])),
    "detr_timm": lambda: _detr(hf.TimmBackboneConfig(backbone="resnet10t", out_indices=[1, 2, 3, 4])),
}
"""Models that timm has no equal of. All take images of 32 pixels."""


def save_transformers(kind, folder):
    torch.manual_seed(0)
    model, processor = (SMALL | TOWERS)[kind]()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder), processor.save_pretrained(folder)
    return folder
