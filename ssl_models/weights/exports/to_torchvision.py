"""`model.safetensors` for a torchvision ResNet or Swin without its classifier."""

import safetensors.torch
import torchvision

from ssl_models.backbones.spec import STOCK_STRIDE
from ssl_models.backbones.swins import SWINS
from ssl_models.weights.exports.export import Export, Trained
from ssl_models.weights.exports.resnets import ResNet, resnet_form
from ssl_models.weights.files import FILE_NAME, serialize
from ssl_models.weights.names import TORCHVISION_SWIN_NAMES, renamed

_IMPORTS = "import torch\nimport torchvision\nfrom safetensors.torch import load_file"
_RESNET_CODE = """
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
_SWIN_SIZE_MULTIPLE = 224
"""At multiples of this size, the windows of 7 cells divide the map of every stage."""


def to_torchvision(trained: Trained) -> Export:
    """Return a standard ResNet or Swin as torchvision holds it."""
    spec = trained.metadata.backbone
    if spec.name in SWINS and not spec.arguments:
        return _swin_to_torchvision(trained)
    return _resnet_to_torchvision(trained)


def _resnet_to_torchvision(trained: Trained) -> Export:
    spec = trained.metadata.backbone
    form = resnet_form(trained, "torchvision")
    if form.form_d or form.scale != 1:
        raise trained.refuse("torchvision", "its ResNets all have one 7x7 stem of 64 channels")
    stride = spec.output_stride or STOCK_STRIDE
    mean, std = trained.mean_and_std()
    warning = f"It has stride {stride}. Build it as the snippet does: the stock form silently gives other features."
    return Export(
        files={FILE_NAME: serialize(trained.tensors, trained.metadata)},
        needs=("torchvision", "safetensors"),
        imports=_IMPORTS,
        code=_RESNET_CODE.format(model=_resnet_construction(spec.name, form, stride), mean=mean, std=std),
        size=trained.metadata.preprocessing.image_size,
        notes=[] if stride == STOCK_STRIDE else [warning],
    )


def _resnet_construction(name: str, form: ResNet, stride: int) -> str:
    """Return the code that builds this ResNet in torchvision, as `model`."""
    constructor = name
    arguments = []
    if name not in torchvision.models.list_models():
        constructor = "ResNet"
        arguments.append(f"torchvision.models.resnet.Bottleneck, {form.blocks}")
        arguments.append(f"groups={form.groups}, width_per_group={form.group_width}")
    is_dilated = stride != STOCK_STRIDE
    if is_dilated and form.bottleneck:
        arguments.append(f"replace_stride_with_dilation={[False, stride == 8, True]}")
    code = f"model = torchvision.models.{constructor}({', '.join(arguments)})"
    if is_dilated and not form.bottleneck:
        stages = "[(model.layer4, 2)]" if stride == 16 else "[(model.layer3, 2), (model.layer4, 4)]"
        code += _DILATE_BASIC_BLOCKS.format(stages=stages)
    return code


def _swin_to_torchvision(trained: Trained) -> Export:
    size = trained.metadata.preprocessing.image_size
    # Like a multi-task encoder, and unlike timm, torchvision pads a map before it shifts its windows.
    if size % _SWIN_SIZE_MULTIPLE:
        raise trained.refuse("torchvision", "it was trained in timm's Swin, which pads this image size otherwise")
    # torchvision stores the indices into the tables of position biases, which timm computes.
    indices = {
        name: buffer.flatten().clone()
        for name, buffer in trained.backbone.named_buffers()
        if name.endswith("relative_position_index")
    }
    tensors = renamed(trained.tensors | indices, TORCHVISION_SWIN_NAMES)
    form = SWINS[trained.metadata.backbone.name]
    mean, std = trained.mean_and_std()
    return Export(
        files={FILE_NAME: safetensors.torch.save(tensors, {"format": "pt"})},
        needs=("torchvision", "safetensors"),
        imports=_IMPORTS,
        code=_SWIN_CODE.format(width=form.width, depths=list(form.depths), heads=list(form.heads), mean=mean, std=std),
        size=size,
    )
