"""A folder that `timm.create_model` opens."""

import re

from ssl_models.backbones.adapters import adapt
from ssl_models.weights.delivery import backbone_files
from ssl_models.weights.exports.export import Export, Trained

_CODE = """
model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
config = timm.data.resolve_model_data_config(model)  # timm.data.create_transform(**config) also resizes.
inputs = (torch.from_numpy(rgb) / 255 - torch.tensor(config["mean"])) / torch.tensor(config["std"])
features = model.forward_features(inputs.permute(2, 0, 1)[None])
"""
_CODE_FOR_USERS_OWN = """
model = timm.create_model({name!r}, **{arguments}).eval()
model.load_state_dict(load_file(f"{{folder}}/model.safetensors"))
inputs = (torch.from_numpy(rgb) / 255 - torch.tensor({mean})) / torch.tensor({std})
features = {forward}(inputs.permute(2, 0, 1)[None])
"""


def to_timm(trained: Trained) -> Export:
    """Return a backbone as a timm folder."""
    if trained.metadata.backbone.is_users_own:
        return _registered_module_to_timm(trained)
    preprocessing = trained.metadata.preprocessing
    # timm's transform cannot map a file's values, so the comment that recommends it goes.
    code = re.sub("  # timm.*", "", _CODE) if preprocessing.values else _CODE
    return Export(
        files=timm_files(trained, "timm"),
        needs=("timm",),
        imports="import timm\nimport torch",
        code=code,
        size=preprocessing.image_size,
    )


def timm_files(trained: Trained, consumer: str) -> dict[str, bytes]:
    """Return the files of a timm folder, for the library `consumer`. A form that timm cannot build is refused."""
    spec = trained.metadata.backbone
    if not spec.is_built_by_timm:
        raise trained.refuse(consumer, "timm has no such network")
    if not spec.opens_in_timm:
        raise trained.refuse(consumer, "timm has no arguments for its stem or its strides")
    return backbone_files(trained.tensors, trained.metadata)


def _registered_module_to_timm(trained: Trained) -> Export:
    """Return the export of a module that a user registered with timm.

    timm leaves `pretrained=True` to the registered function, which may ignore it, so the snippet loads the file.
    """
    name, arguments = trained.metadata.backbone.timm_arguments()
    mean, std = trained.mean_and_std()
    forward = "model.forward_features" if adapt(trained.backbone).pools_a_map else "model"
    arguments = {"num_classes": 0, **arguments}
    return Export(
        files=timm_files(trained, "timm"),
        needs=("timm",),
        imports="import timm\nimport torch\nfrom safetensors.torch import load_file",
        code=_CODE_FOR_USERS_OWN.format(name=name, arguments=arguments, mean=mean, std=std, forward=forward),
        size=trained.metadata.preprocessing.image_size,
        notes=[f"{name} is not part of timm, so first run the code that registers it there."],
        why_unchecked=f"only your own program knows {name}",
    )
