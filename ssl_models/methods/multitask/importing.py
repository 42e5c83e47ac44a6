"""The checkpoints of the PGT and TIT authors' program. They hold no settings, so all follows from keys and shapes."""

import logging
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations_with_replacement
from typing import Any

from torch import Tensor

from ssl_models.backbones.spec import BackboneSpec
from ssl_models.backbones.swins import SWINS, with_timm_patch_merging
from ssl_models.core.preprocessing import Preprocessing, canvas_for
from ssl_models.dense.tasks import BENCHMARKS, Benchmark
from ssl_models.methods.multitask.loading import describe
from ssl_models.methods.multitask.model import MultiTaskNetwork
from ssl_models.methods.multitask.network.swin import STAGE_STRIDES, WINDOW
from ssl_models.methods.multitask.spec import STRIDE, NetworkSpec
from ssl_models.weights.files import with_prefix
from ssl_models.weights.importing import Imported, Mismatch, Reader, load_exactly

log = logging.getLogger(__name__)

Tensors = Mapping[str, Tensor]

_DERIVED_BUFFERS = ("relative_position_index", "attn_mask", "num_batches_tracked")
"""Their checkpoints store these, and our network does not."""
_MAX_IMAGE_SIDE = 2048
_STEM_WEIGHT = "backbone.patch_embed.proj.weight"


def _matches(tensors: Tensors) -> bool:
    """Return whether the tensors have a Swin's stem and a task's head, under the authors' names."""
    return _STEM_WEIGHT in tensors and any(name.endswith(".last_conv.weight") for name in tensors)


def _read(tensors: Tensors) -> Imported:
    """Build the network that the tensors belong to, and load them."""
    try:
        backbone, spec = _infer_network(tensors)
    except KeyError as error:
        raise Mismatch(f"the tensor {error.args[0]} is missing") from None
    except (IndexError, ValueError, ZeroDivisionError):
        raise Mismatch("its tensors' shapes fit no network of that program") from None
    network = MultiTaskNetwork(backbone, spec)
    learned = {
        name: tensor for name, tensor in with_timm_patch_merging(tensors).items() if not name.endswith(_DERIVED_BUFFERS)
    }
    load_exactly(network, learned, allow_spare=False)
    metadata = describe(_architecture(spec), backbone, spec, Preprocessing.for_size(224))
    height, width = spec.image_size
    log.info(f"{metadata.method} for {', '.join(network.tasks)}, at {height}x{width}.")
    return Imported(network, metadata)


def _architecture(spec: NetworkSpec) -> str:
    if not spec.conditional:
        return "multi_decoder"
    return "tit" if spec.decoder == "gate" else "pgt"


def _infer_network(tensors: Tensors) -> tuple[BackboneSpec, NetworkSpec]:
    outputs = _head_outputs(tensors)
    benchmarks = _benchmarks_with(outputs)
    task = next(iter(outputs))  # All tasks have parts of the same shapes, so any one shows them.
    width = len(tensors[_STEM_WEIGHT])
    backbone = _swin_name(width, _stage_depths(with_prefix(tensors, "backbone.")))

    is_conditional = any(name.startswith("decoders.all.") for name in tensors)
    decoder_prefix = "decoders.all." if is_conditional else f"decoders.{task}."
    parts = _encoder_parts(tensors, task, width) | _decoder_parts(tensors, decoder_prefix, task, width)
    gate_cells = None
    if parts["decoder"] == "gate":
        gate_cells = len(tensors[f"{decoder_prefix}task_emb_gens.{task}.mlp.weight"]) // parts["task_map_channels"]
    size = _image_size(tensors, gate_cells, benchmarks)
    benchmark = next((benchmark for benchmark in benchmarks if benchmark.image_size == size), benchmarks[0])

    spec = NetworkSpec(
        tasks=tuple(benchmark.tasks[name] for name in benchmark.tasks if name in outputs),
        image_size=size,
        canvas_size=canvas_for(max(size)),
        conditional=is_conditional,
        decoder_width=width,
        head="transpose" if f"heads.{task}.upsample1.weight" in tensors else "base",
        **parts,
    )
    return BackboneSpec(name=backbone), spec


def _head_outputs(tensors: Tensors) -> dict[str, int]:
    """Return the number of output channels of each task's head."""
    return {
        match[1]: len(tensor)
        for name, tensor in tensors.items()
        if (match := re.fullmatch(r"heads\.(\w+)\.last_conv\.weight", name))
    }


def _benchmarks_with(outputs: Mapping[str, int]) -> list[Benchmark]:
    """Return the benchmarks that have all of these tasks, with these numbers of outputs."""
    benchmarks = [
        benchmark
        for benchmark in BENCHMARKS.values()
        if all(name in benchmark.tasks and benchmark.tasks[name].outputs == count for name, count in outputs.items())
    ]
    if not benchmarks:
        heads = ", ".join(f"{name}: {count}" for name, count in outputs.items())
        raise Mismatch(f"its heads ({heads}) fit neither benchmark")
    return benchmarks


def _swin_name(width: int, depths: tuple[int, ...]) -> str:
    for name, form in SWINS.items():
        if form.width == width and form.depths == depths:
            return name
    raise Mismatch(f"its encoder, of width {width} with the blocks {depths}, is no Swin T, S, B or L")


def _stage_depths(tensors: Tensors) -> tuple[int, ...]:
    """Return the number of blocks in each stage of an encoder or a decoder."""
    blocks = {match.groups() for name in tensors if (match := re.match(r"layers\.(\d+)\.blocks\.(\d+)\.", name))}
    depths = Counter(int(stage) for stage, _ in blocks)
    return tuple(depths[stage] for stage in sorted(depths))


def _prompt_count(tensors: Tensors, prefix: str, task: str) -> int:
    prompts = tensors.get(f"{prefix}all_prompt_embeddings.{task}.0")  # (blocks, P, D)
    return 0 if prompts is None else prompts.shape[1]


def _encoder_parts(tensors: Tensors, task: str, width: int) -> dict[str, Any]:
    """Return the fields of `NetworkSpec` for the encoder's prompts and adapters."""
    parts: dict[str, Any] = {"prompts": _prompt_count(tensors, "backbone.", task)}
    # The last stage is the widest, and so shows the ratios with the least rounding.
    adapter = with_prefix(tensors, "backbone.layers.3.blocks.0.adapters_att.")
    last_width = 8 * width
    if f"down_task.{task}.weight" in adapter:
        hidden, rank = adapter[f"down_task.{task}.weight"].shape
        parts |= {"adapter": "mix", "down_ratio": last_width // hidden, "reduction_ratio": hidden // rank}
    elif f"down.{task}.weight" in adapter:
        hidden = len(adapter[f"down.{task}.weight"])
        parts |= {"adapter": "plain", "down_ratio": last_width // hidden}
    return parts


def _decoder_parts(tensors: Tensors, prefix: str, task: str, width: int) -> dict[str, Any]:
    """Return the fields of `NetworkSpec` for the decoder whose tensors begin with `prefix`."""
    if f"{prefix}out_gate.weight" in tensors:
        return {
            "decoder": "gate",
            "task_vector_size": tensors[f"{prefix}all_task_inds.{task}"].numel(),
            "task_map_channels": tensors[f"{prefix}out_gate.weight"].shape[1] - width,
        }
    depths = _stage_depths(with_prefix(tensors, prefix))
    if not depths:
        return {"decoder": "fusion"}
    # A table of position biases is ((2 * window - 1) ** 2, heads).
    bias_tables = [
        tensors[f"{prefix}layers.{stage}.blocks.0.attn.relative_position_bias_table"] for stage in range(len(depths))
    ]
    heads = tuple(table.shape[1] for table in bias_tables)
    if any(width % count for count in heads):
        raise Mismatch(f"its decoder's heads do not divide its width, {width}, so it cannot have run")
    return {
        "decoder": "prompt",
        "decoder_prompts": _prompt_count(tensors, prefix, task),
        "decoder_depths": depths,
        "decoder_heads": heads,
        "decoder_window": (math.isqrt(len(bias_tables[0])) + 1) // 2,
        "decoder_mlp_ratio": len(tensors[f"{prefix}layers.0.blocks.0.mlp.fc1.weight"]) / width,
    }


def _image_size(tensors: Tensors, gate_cells: int | None, benchmarks: Sequence[Benchmark]) -> tuple[int, int]:
    """Return a size that gives the stored numbers of windows and gate cells: a benchmark's, or else the squarest."""
    all_sizes = combinations_with_replacement(range(STRIDE, _MAX_IMAGE_SIDE + 1, STRIDE), 2)
    candidates = [benchmark.image_size for benchmark in benchmarks]
    candidates += sorted(all_sizes, key=lambda size: size[1] / size[0])
    for size in candidates:
        if _fits_attention_masks(tensors, size) and gate_cells in (None, math.prod(size) // STRIDE**2):
            return size
    raise Mismatch("no image size gives both its attention masks and its task maps")


def _fits_attention_masks(tensors: Tensors, size: tuple[int, int]) -> bool:
    """Return whether each stored mask of a shifted block has one entry for each window of an image of this size."""
    for stage, stride in enumerate(STAGE_STRIDES):
        mask = tensors.get(f"backbone.layers.{stage}.blocks.1.attn_mask")
        windows = math.prod(math.ceil(side / stride / WINDOW) for side in size)
        if mask is not None and len(mask) != windows:
            return False
    return True


READERS = [Reader("a checkpoint of the PGT and TIT authors' program", _matches, _read)]
