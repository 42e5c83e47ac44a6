"""`model.safetensors` for a torchvision ResNet or Swin without its classifier."""

import safetensors.torch
import torchvision

from ssl_models.backbones.swins import SWINS
from ssl_models.weights.exports.export import Export, Trained
from ssl_models.weights.exports.resnets import ResNet, resnet_form
from ssl_models.weights.files import FILE_NAME, serialize
from ssl_models.weights.names import TORCHVISION_SWIN_NAMES, renamed

_IMPORTS = "import torch\nimport torchvision\nfrom safetensors.torch import load_file"
_CODE = """
{model}
model.fc = torch.nn.Identity()
model.load_state_dict(load_file(f"{{folder}}/model.safetensors"))
inputs = (torch.from_numpy(rgb) / 255 - torch.tensor({mean})) / torch.tensor({std})
body = torchvision.models._utils.IntermediateLayerGetter(model.eval(), {{"layer4": "map"}})
features = body(inputs.permute(2, 0, 1)[None])["map"]  # model(...) gives its mean.
"""
_DILATE_BASIC_BLOCKS = """
for stage, dilation in {stages}:  # torchvision has no argument that dilates these blocks.
    stage[0].conv1.stride = stage[0].downsample[0].stride = (1, 1)
    for convolution in (x for block in stage for x in (block.conv1, block.conv2)):
        convolution.dilation = convolution.padding = (dilation, dilation)
    stage[0].conv1.dilation = stage[0].conv1.padding = (dilation // 2, dilation // 2)"""

_SWIN_CODE = """
model = torchvision.models.SwinTransformer([4, 4], {width}, {depths}, {heads}, [7, 7])
model.head = torch.nn.Identity()
model.load_state_dict(load_file(f"{{folder}}/model.safetensors"))
inputs = (torch.from_numpy(rgb) / 255 - torch.tensor({mean})) / torch.tensor({std})
features = model.norm(model.eval().features(inputs.permute(2, 0, 1)[None]))  # Channels come last.
"""


def to_torchvision(trained: Trained) -> Export:
    if trained.description.backbone.name in SWINS and not trained.description.backbone.arguments:
        return _swin(trained)
    spec, form = trained.description.backbone, resnet_form(trained, "torchvision")
    if form.form_d or form.scale != 1:
        raise trained.refuse("torchvision", "its ResNets all have one 7x7 stem of 64 channels")
    stride, (mean, std) = spec.output_stride or 32, trained.mean_and_std()
    warning = f"It has stride {stride}. Build it as the snippet does: the stock form silently gives other features."
    return Export(
        files={FILE_NAME: serialize(trained.tensors, trained.description)},
        needs=("torchvision", "safetensors"),
        imports=_IMPORTS,
        code=_CODE.format(model=_construction(spec.name, form, stride), mean=mean, std=std),
        size=trained.description.preprocessing.image_size,
        notes=[warning] if stride != 32 else [],
    )


def _swin(trained: Trained) -> Export:
    """Like a multi-task encoder, and unlike timm, torchvision pads a map before it shifts its windows."""
    spec, (mean, std) = trained.description.backbone, trained.mean_and_std()
    if trained.description.preprocessing.image_size % 224:
        raise trained.refuse("torchvision", "it was trained in timm's Swin, which pads this image size otherwise")
    form, buffers = SWINS[spec.name], trained.backbone.named_buffers()
    indices = {name: x.flatten().clone() for name, x in buffers if name.endswith("relative_position_index")}
    return Export(
        files={
            FILE_NAME: safetensors.torch.save(
                renamed(trained.tensors | indices, TORCHVISION_SWIN_NAMES), {"format": "pt"}
            )
        },
        needs=("torchvision", "safetensors"),
        imports=_IMPORTS,
        code=_SWIN_CODE.format(width=form.width, depths=list(form.depths), heads=list(form.heads), mean=mean, std=std),
        size=trained.description.preprocessing.image_size,
    )


def _construction(name: str, form: ResNet, stride: int) -> str:
    arguments = []
    if name not in torchvision.models.list_models():
        name = "ResNet"
        arguments = [
            f"torchvision.models.resnet.Bottleneck, {form.blocks}",
            f"groups={form.groups}, width_per_group={form.group_width}",
        ]
    if stride != 32 and form.bottleneck:
        arguments.append(f"replace_stride_with_dilation={[False, stride == 8, True]}")
    model = f"model = torchvision.models.{name}({', '.join(arguments)})"
    if stride == 32 or form.bottleneck:
        return model
    stages = "[(model.layer4, 2)]" if stride == 16 else "[(model.layer3, 2), (model.layer4, 4)]"
    return model + _DILATE_BASIC_BLOCKS.format(stages=stages)
