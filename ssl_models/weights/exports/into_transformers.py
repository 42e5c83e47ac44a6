"""A backbone that came out of one of transformers' models, put back into it or saved as transformers' own network."""

import tempfile
from pathlib import Path
from typing import Any

from ssl_models.backbones.transformers_network import TOWER_PREFIX, build_tower
from ssl_models.core.errors import UserError
from ssl_models.weights.exports.export import Export, Trained
from ssl_models.weights.files import ModelMetadata, with_prefix
from ssl_models.weights.hub import is_hub_id, repository_of, revision_of
from ssl_models.weights.matching import is_derived
from ssl_models.weights.transformers_towers import find_tower, load_whole_model, reading_with_transformers

# What a model's processor needs for text. They are copied, since loading a tokenizer may need another package.
_TEXT_FILES = (
    "tokenizer*",
    "*.model",
    "vocab.*",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "processor_config.json",
    "chat_template.*",
)
_CODE = """
model = transformers.{model_class}.from_pretrained(folder{options})
vision = model{path}  # The part that was trained.
inputs = (torch.from_numpy(rgb) / 255 - torch.tensor({mean})) / torch.tensor({std})
with torch.no_grad():
    features = vision(inputs.permute(2, 0, 1)[None]{call_options}){last}
"""


def original_on_the_hub(metadata: ModelMetadata) -> str | None:
    """Return the Hub id of the model that these weights were first taken from, if transformers builds them."""
    starts = [origin for origin in metadata.origins if "teacher" not in origin["role"]]
    names = [origin["name"] for origin in starts if origin["library"] == "transformers" and is_hub_id(origin["name"])]
    return names[-1] if names and metadata.backbone.is_from_transformers else None


def into_original(trained: Trained, original: str) -> Export:
    """Return the whole model at `original`, with its processor, and with the trained backbone in place of its own."""
    spec = trained.metadata.backbone
    tensors = with_prefix(trained.tensors, TOWER_PREFIX) if spec.is_from_transformers else trained.tensors
    location = repository_of(original) if is_hub_id(original) else Path(original).expanduser()
    revision = revision_of(original) if is_hub_id(original) else None
    with reading_with_transformers(original) as transformers:
        model, _ = load_whole_model(transformers, location, revision)
        prefix, tower = find_tower(transformers, model)
        wanted = {name: tensor.shape for name, tensor in tower.state_dict().items() if not is_derived(name)}
        offered = {name: tensor.shape for name, tensor in tensors.items() if not is_derived(name)}
        kept = {name: shape for name, shape in wanted.items() if name.startswith("pooler.") and name not in offered}
        if offered | kept != wanted:
            raise UserError(f"{spec.name} did not come out of {original}, or is of another form. Leave out --into.")
        tower.load_state_dict({name: tensors[name] for name in offered}, strict=False)
        processor = transformers.AutoImageProcessor.from_pretrained(
            location, revision=revision, trust_remote_code=False
        )
        files = _saved_files(model, processor) | _text_files(location, revision)
    notes = []
    if tower is not model:
        notes.append(
            f"The other parts of {Path(original).name} are unchanged. Tune them to the new features before use."
        )
    return _as_export(trained, files, model, prefix, {}, notes)


def tower_alone(trained: Trained, processor_config: bytes) -> Export:
    """Return a backbone as the network of transformers that it is, without the other parts of its model."""
    spec = trained.metadata.backbone
    with reading_with_transformers(spec.name):
        tower = build_tower(spec.name, spec.model_args)
        tower.load_state_dict(with_prefix(trained.tensors, TOWER_PREFIX))
        files = _saved_files(tower) | {"preprocessor_config.json": processor_config}
    notes = ["This is the vision network alone. --into ORIGINAL gives the whole model that it came from."]
    return _as_export(trained, files, tower, "", spec.model_args["options"], notes)


def _text_files(location: str | Path, revision: str | None) -> dict[str, bytes]:
    """Return the tokenizer's files of a model on the Hub or in a folder, by name."""
    from huggingface_hub import snapshot_download

    folder = location
    if not isinstance(folder, Path):
        folder = Path(snapshot_download(folder, revision=revision, allow_patterns=list(_TEXT_FILES)))
    return {file.name: file.read_bytes() for pattern in _TEXT_FILES for file in folder.glob(pattern) if file.is_file()}


def _saved_files(*parts: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        for part in parts:
            part.save_pretrained(folder)
        return {file.name: file.read_bytes() for file in Path(folder).iterdir() if file.is_file()}


def _as_export(
    trained: Trained, files: dict[str, bytes], model: Any, prefix: str, options: dict[str, Any], notes: list[str]
) -> Export:
    """Return the export, with a snippet that runs the part of `model` whose tensors' names begin with `prefix`."""
    network = trained.backbone
    call_options = ""
    last = "[-1]"  # One of timm's networks gives a list of maps.
    if trained.metadata.backbone.is_from_transformers:
        last = ".feature_maps[-1]" if hasattr(network.tower, "out_features") else ".last_hidden_state"
        if network.takes("interpolate_pos_encoding"):
            call_options = ", interpolate_pos_encoding=True"
        if network.takes("noise"):  # MAE would hide most patches, and shuffle the others.
            options = {**options, "mask_ratio": 0.0}
            patches = (trained.metadata.preprocessing.image_size // network.patch_size) ** 2
            call_options += f", noise=torch.arange({patches})[None]"
    mean, std = trained.mean_and_std()
    code = _CODE.format(
        model_class=type(model).__name__,
        options="".join(f", {name}={value}" for name, value in options.items()),
        path="".join(f".{name}" for name in prefix.split(".") if name),
        mean=mean,
        std=std,
        call_options=call_options,
        last=last,
    )
    return Export(
        files=files,
        needs=("transformers",),
        imports="import torch\nimport transformers",
        code=code,
        size=trained.metadata.preprocessing.image_size,
        notes=notes,
    )
