"""The checkpoints of the PGT and TIT authors' program. They hold no settings, so all follows from keys and shapes."""

import logging
import math
import re
from collections.abc import Mapping
from itertools import combinations_with_replacement
from typing import Any

from torch import Tensor

from ssl_models.backbones.building import BackboneSpec
from ssl_models.backbones.swins import SWINS, merged_at_start
from ssl_models.core.preprocessing import Preprocessing, canvas_for
from ssl_models.dense.tasks import BENCHMARKS, Benchmark
from ssl_models.methods.multitask.loading import describe
from ssl_models.methods.multitask.model import MultiTaskNetwork
from ssl_models.methods.multitask.network.swin import WINDOW
from ssl_models.methods.multitask.spec import STRIDE, NetworkSpec
from ssl_models.weights.files import with_prefix
from ssl_models.weights.importing import Imported, Mismatch, Reader, load_exactly

log = logging.getLogger(__name__)

Tensors = Mapping[str, Tensor]

_DERIVED = ("relative_position_index", "attn_mask", "num_batches_tracked")
_LONGEST = 2048


def _read(tensors: Tensors) -> Imported:
    try:
        backbone, spec = _infer(tensors)
    except KeyError as error:
        raise Mismatch(f"the tensor {error.args[0]} is missing") from None
    except (IndexError, ValueError, ZeroDivisionError):
        raise Mismatch("its tensors' shapes fit no network of that program") from None
    network = MultiTaskNetwork(backbone, spec)
    kept = {name: x for name, x in merged_at_start(tensors).items() if not name.endswith(_DERIVED)}
    load_exactly(network, kept, allow_spare=False)
    architecture = "multi_decoder" if not spec.conditional else "tit" if spec.decoder == "gate" else "pgt"
    description = describe(architecture, backbone, spec, Preprocessing.for_size(224))
    log.info(f"{description.method} for {', '.join(network.tasks)}, at {spec.image_size[0]}x{spec.image_size[1]}.")
    return Imported(network, description)


def _infer(tensors: Tensors) -> tuple[BackboneSpec, NetworkSpec]:
    outputs = {
        found[1]: len(x)
        for name, x in tensors.items()
        if (found := re.fullmatch(r"heads\.(\w+)\.last_conv\.weight", name))
    }
    fitting = [
        benchmark
        for benchmark in BENCHMARKS.values()
        if all(name in benchmark.tasks and benchmark.tasks[name].outputs == count for name, count in outputs.items())
    ]
    if not fitting:
        raise Mismatch(f"its heads ({', '.join(f'{name}: {n}' for name, n in outputs.items())}) fit neither benchmark")
    task, conditional = next(iter(outputs)), any(name.startswith("decoders.all.") for name in tensors)
    width, depths = len(tensors["backbone.patch_embed.proj.weight"]), _depths(with_prefix(tensors, "backbone."))
    backbone = next((name for name, form in SWINS.items() if (form.width, form.depths) == (width, depths)), None)
    if backbone is None:
        raise Mismatch(f"its encoder, of width {width} with the blocks {depths}, is no Swin T, S, B or L")
    decoder = f"decoders.{'all' if conditional else task}."
    parts = _encoder_parts(tensors, task, width) | _decoder_parts(tensors, decoder, task, width)
    cells = None
    if parts["decoder"] == "gate":
        cells = len(tensors[f"{decoder}task_emb_gens.{task}.mlp.weight"]) // parts["task_map_channels"]
    size = _image_size(tensors, cells, fitting)
    benchmark = next((benchmark for benchmark in fitting if benchmark.image_size == size), fitting[0])
    return BackboneSpec(name=backbone), NetworkSpec(
        tasks=tuple(x for name, x in benchmark.tasks.items() if name in outputs),
        image_size=size,
        canvas_size=canvas_for(max(size)),
        conditional=conditional,
        decoder_width=width,
        head="transpose" if f"heads.{task}.upsample1.weight" in tensors else "base",
        **parts,
    )


def _depths(tensors: Tensors) -> tuple[int, ...]:
    blocks = {found.groups() for name in tensors if (found := re.match(r"layers\.(\d+)\.blocks\.(\d+)\.", name))}
    stages = [int(stage) for stage, _ in blocks]
    return tuple(stages.count(stage) for stage in sorted(set(stages)))


def _prompts(tensors: Tensors, owner: str, task: str) -> int:
    prompts = tensors.get(f"{owner}all_prompt_embeddings.{task}.0")
    return 0 if prompts is None else prompts.shape[1]


def _encoder_parts(tensors: Tensors, task: str, width: int) -> dict[str, Any]:
    """The last stage is the widest, and so shows the ratios with the least rounding."""
    parts: dict[str, Any] = {"prompts": _prompts(tensors, "backbone.", task)}
    adapter = with_prefix(tensors, "backbone.layers.3.blocks.0.adapters_att.")
    if f"down_task.{task}.weight" in adapter:
        hidden, rank = adapter[f"down_task.{task}.weight"].shape
        parts |= {"adapter": "mix", "down_ratio": 8 * width // hidden, "reduction_ratio": hidden // rank}
    elif f"down.{task}.weight" in adapter:
        parts |= {"adapter": "plain", "down_ratio": 8 * width // len(adapter[f"down.{task}.weight"])}
    return parts


def _decoder_parts(tensors: Tensors, prefix: str, task: str, width: int) -> dict[str, Any]:
    if f"{prefix}out_gate.weight" in tensors:
        return {
            "decoder": "gate",
            "task_vector_size": tensors[f"{prefix}all_task_inds.{task}"].numel(),
            "task_map_channels": tensors[f"{prefix}out_gate.weight"].shape[1] - width,
        }
    if not (depths := _depths(with_prefix(tensors, prefix))):
        return {"decoder": "fusion"}
    tables = [tensors[f"{prefix}layers.{x}.blocks.0.attn.relative_position_bias_table"] for x in range(len(depths))]
    if any(width % table.shape[1] for table in tables):
        raise Mismatch(f"its decoder's heads do not divide its width, {width}, so it cannot have run")
    return {
        "decoder": "prompt",
        "decoder_prompts": _prompts(tensors, prefix, task),
        "decoder_depths": depths,
        "decoder_heads": tuple(table.shape[1] for table in tables),
        "decoder_window": (math.isqrt(len(tables[0])) + 1) // 2,
        "decoder_mlp_ratio": len(tensors[f"{prefix}layers.0.blocks.0.mlp.fc1.weight"]) / width,
    }


def _image_size(tensors: Tensors, cells: int | None, benchmarks: list[Benchmark]) -> tuple[int, int]:
    """From the numbers of windows and of the gate's cells: a benchmark's size if it fits, else the squarest."""
    masks = {stage: tensors.get(f"backbone.layers.{stage}.blocks.1.attn_mask") for stage in range(4)}
    others = combinations_with_replacement(range(STRIDE, _LONGEST + 1, STRIDE), 2)
    for size in (*(x.image_size for x in benchmarks), *sorted(others, key=lambda sides: sides[1] / sides[0])):
        windows = {stage: math.prod(math.ceil(side / (4 << stage) / WINDOW) for side in size) for stage in masks}
        fits = all(mask is None or len(mask) == windows[stage] for stage, mask in masks.items())
        if fits and cells in (None, math.prod(size) // STRIDE**2):
            return size
    raise Mismatch("no image size gives both its attention masks and its task maps")


def _matches(tensors: Tensors) -> bool:
    return "backbone.patch_embed.proj.weight" in tensors and any(name.endswith(".last_conv.weight") for name in tensors)


READERS = [Reader("a checkpoint of the PGT and TIT authors' program", _matches, _read)]
