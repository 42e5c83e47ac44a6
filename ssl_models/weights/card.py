"""A backbone's model card, for the Hub."""

import json
from pathlib import Path

from ssl_models.weights.files import ModelMetadata

_TITLES = {
    "knn_top1": "k-NN accuracy, %",
    "teacher_knn_top1": "the teacher's k-NN accuracy, %",
    "neighbour_match": "images whose nearest neighbour for the teacher is among the student's ten, %",
    "identity_top1": "top-1 among the evaluation identities, %",
    "dense_match": "cells matched between two views, %",
    "view_match": "images matched between two views, %",
    "effective_rank": "effective rank of the features",
}
_IN_TIMM = """
timm opens it too, and takes `hf-hub:OWNER/NAME` in the same way:

```python
import timm
backbone = timm.create_model("local-dir:.", pretrained=True).eval()
```"""


def loading_snippet(path: Path | str, description: ModelMetadata) -> str:
    size = description.preprocessing.image_size
    return (
        "import ssl_models, torch\n"
        f"backbone = ssl_models.load({str(path)!r})\n"
        f"features = backbone(torch.randn(1, {description.backbone.channels}, {size}, {size}))"
    )


def backbone_card(description: ModelMetadata) -> str:
    spec = description.backbone
    use = (
        'From inside this folder, or with its Hub id in place of ".":\n\n'
        f"```python\n{loading_snippet('.', description)}\n```\n\n"
        "`backbone.preprocess(image)` prepares a Pillow image or a file for it.\n"
    )
    if spec.is_users_own:
        use += f"\n`{spec.name}` is not part of timm, so first run the code that registers it there."
        return model_card(description, "ssl_models", use)
    if not spec.opens_in_timm:
        use += "\ntimm cannot express this form, so only `ssl_models.load` opens it."
        return model_card(description, "ssl_models", use)
    return model_card(description, "timm", use + _IN_TIMM)


def tile_advice(tile_size: int) -> str:
    """What to tell the users of a backbone that was trained on tiles."""
    return (
        f"It was trained on tiles of {tile_size}x{tile_size} pixels. Do not shrink a larger scene: cut it into such "
        "tiles, and prepare each as an image."
    )


def model_card(description: ModelMetadata, library: str, use: str) -> str:
    trained = f", trained with {description.method}" if description.method else ""
    steps = f", after {description.step:,} steps" if description.step else ""
    stored = description.to_json()
    sections = [
        f"---\nlibrary_name: {library}\npipeline_tag: image-feature-extraction\ntags: [ssl_models]\n---",
        f"# {description.backbone.name}{trained}",
        f"A backbone without a classifier{steps}."
        + (f" The method: {description.citation}." if description.citation else ""),
        f"## Use\n\n{use}",
        f"## Preprocessing\n\n{_preprocessing(description)}",
        _scores(description),
        _listing("Derived from", {"origins": stored["origins"] or None}),
        _listing("Data", stored["data"]),
        _listing("Settings", stored["settings"]),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _preprocessing(description: ModelMetadata) -> str:
    own, stride = description.preprocessing, description.backbone.output_stride
    side = "each side of an image" if own.crop_mode == "squash" else "each image's shorter side"
    mean, std = (", ".join(f"{x:.6g}" for x in values) for values in (own.mean, own.std))
    is_whole = own.crop_mode == "squash" and own.crop_share == 1
    part = "the whole image" if is_whole else f"the central {own.crop_share:.1%} of {side}"
    text = (
        f"Take {part}, and resize it to {own.image_size}x{own.image_size} "
        f"pixels ({own.interpolation}, antialiased). From its {'channels' if own.values else 'RGB values'} in 0..1, "
        f"subtract the mean ({mean}) and divide by the standard deviation ({std})."
    )
    if values := own.values:
        ranges = ", ".join(
            f"{b} from {x} to {y}" for b, x, y in zip(values.bands, values.low, values.high, strict=True)
        )
        scaling = "Each file is first scaled by its own range. " if values.scales_each_file else ""
        text = (
            f"Its files have {values.stored_bands or 'any number of'} band(s) of {values.kind}. {scaling}The channels "
            f"are these bands, counted from 1, each clipped and scaled to 0..1: {ranges}. A pixel without data takes "
            "its band's mean. "
            f"`preprocess` does all this, and timm's own transform does not.\n\n{text}"
        )
    if description.tile_size:
        text += f"\n\n{tile_advice(description.tile_size)}"
    if stride:
        text += (
            f"\n\nThe feature map has one cell for every {stride} pixels. A network built with another stride loads "
            "these weights without complaint, and gives other features."
        )
    return text


def _scores(description: ModelMetadata) -> str:
    first, last = (description.scores.get(when, {}) for when in ("first", "last"))
    rows = [
        f"| {title} | {f'{first[name]:,.4g}' if name in first else ''} | {last[name]:,.4g} |"
        for name, title in _TITLES.items()
        if name in last
    ]
    if not rows:
        return ""
    header = "| score | before training | these weights |\n|---|---|---|"
    return "\n".join([f"## Scores\n\nThe run's own monitor, on {last['images']:,.0f} images.\n", header, *rows])


def _listing(title: str, values: dict[str, object]) -> str:
    """Each value is JSON on one line, so no name that a user chose can close the block."""
    lines = "".join(f"{name}: {json.dumps(value)}\n" for name, value in values.items() if value is not None)
    return f"## {title}\n\n```yaml\n{lines}```" if lines else ""
