"""The settings that choose a multi-task network's parts, and which of them go together."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ssl_models.core.errors import UserError
from ssl_models.core.settings.fields import flag, refuse_unused, require_range

METHODS = {"multi_decoder": "Multi-decoder", "pgt": "PGT", "tit": "TIT"}
"""Each architecture's name in messages and stored files."""

PART_NAMES = ("prompts", "adapter", "decoder")
_DEFAULT_PARTS: dict[str, dict[str, Any]] = {
    "multi_decoder": {"prompts": 0, "adapter": "none", "decoder": "fusion"},
    "pgt": {"prompts": 10, "adapter": "none", "decoder": "prompt"},
    "tit": {"prompts": 0, "adapter": "mix", "decoder": "gate"},
}


class RequiredPart(NamedTuple):
    """The part that a setting belongs to, and the choices of that part which use the setting."""

    part: str
    choices: tuple[str, ...]


_PROMPT_DECODER = RequiredPart("decoder", ("prompt",))
_GATE_DECODER = RequiredPart("decoder", ("gate",))
REQUIRED_PART = {
    "down_ratio": RequiredPart("adapter", ("plain", "mix")),
    "reduction_ratio": RequiredPart("adapter", ("mix",)),
    "decoder_prompts": _PROMPT_DECODER,
    "decoder_depths": _PROMPT_DECODER,
    "decoder_heads": _PROMPT_DECODER,
    "decoder_window": _PROMPT_DECODER,
    "decoder_mlp_ratio": _PROMPT_DECODER,
    "decoder_drop_path": _PROMPT_DECODER,
    "decoder_dropout": _PROMPT_DECODER,
    "decoder_attention_dropout": _PROMPT_DECODER,
    "task_vector_size": _GATE_DECODER,
    "task_map_channels": _GATE_DECODER,
}
"""The settings that only some adapters or decoders have."""


@dataclass(frozen=True, kw_only=True)
class ArchitectureConfig:
    """How the network tells its tasks apart."""

    architecture: Literal["multi_decoder", "pgt", "tit"] = "multi_decoder"
    """One encoding and a decoder for each task; or one decoder, and an encoding for each task by prompts (PGT) or by
    adapters (TIT)."""

    prompts: int | None = None
    """Learned tokens for each task in each block of the encoder. Unset: 10 for PGT, else 0."""

    adapter: Literal["none", "plain", "mix"] | None = None
    """Two in each block of the encoder: wholly the task's own, or mostly shared. Unset: mix for TIT, else none."""

    down_ratio: int | None = None
    """An adapter is this many times narrower than its block. Unset: 4."""

    reduction_ratio: int | None = None
    """The mix adapter's factors are this many times narrower again. Unset: 2."""

    decoder: Literal["fusion", "prompt", "gate"] | None = None
    """Fusion alone, or followed by PGT's blocks or TIT's gate. Unset: the architecture's own."""

    decoder_width: int | None = None
    """Channels of the decoder. Unset: those of a Swin's first stage; for other backbones 96."""

    decoder_prompts: int | None = None
    """As --prompts, in the prompt decoder. Unset: 10, or 0 in a multi-decoder."""

    decoder_depths: tuple[int, ...] | None = None
    """Blocks in each stage of the prompt decoder. Unset: 2 2."""

    decoder_heads: tuple[int, ...] | None = None
    """Attention heads in each of those stages. Unset: 6 3 or, where 6 does not divide the width, heads of 16 and
    32 channels."""

    decoder_window: int | None = None
    """Side of its attention windows. Unset: 7."""

    decoder_mlp_ratio: float | None = None
    """Its MLPs are this many times wider than its blocks. Unset: 4."""

    decoder_drop_path: float | None = None
    """As --drop-path, for its first block, falling to 0 at the last. Unset: 0.1."""

    decoder_dropout: float | None = None
    """Dropout after its attention and in its MLPs. Unset: 0."""

    decoder_attention_dropout: float | None = None
    """Dropout of its attention weights. Unset: 0."""

    task_vector_size: int | None = None
    """Length of each task's learned vector in the gate decoder. Unset: 64."""

    task_map_channels: int | None = None
    """Channels of the map that the gate decoder makes of that vector. Unset: 16."""

    head: Literal["transpose", "base", "detail"] | None = None
    """Two transposed convolutions and a 1x1 one; a 1x1 convolution and a bilinear enlargement, which learns sooner; or
    a few convolutions that also see the pixels. Unset: transpose for a Swin, as published, detail for a ViT, else
    base."""

    task_statistics: bool | None = None
    """Keep the running statistics of PGT's and TIT's BatchNorm apart for each task. The authors keep one average, which
    scores worse. Unset: apart."""

    def __post_init__(self) -> None:
        require_range(self, "prompts", "decoder_prompts", low=0, high=256)
        require_range(self, "down_ratio", "reduction_ratio", "task_vector_size", "task_map_channels", low=1, high=1024)
        require_range(self, "decoder_width", low=4, high=4096)
        require_range(self, "decoder_window", low=2, high=32)
        require_range(self, "decoder_mlp_ratio", low=0.25, high=16)
        require_range(self, "decoder_drop_path", "decoder_dropout", "decoder_attention_dropout", low=0, high=0.9)
        for name in ("decoder_depths", "decoder_heads"):
            counts = getattr(self, name)
            if counts is None:
                continue
            if not counts or not all(0 < count <= 64 for count in counts):
                raise UserError(f"{flag(name)} is {counts}; give one or more numbers from 1 to 64.")

    def parts(self) -> dict[str, Any]:
        """Return the prompts, adapter and decoder, as given or else as the architecture has them."""
        given = {name: getattr(self, name) for name in PART_NAMES if getattr(self, name) is not None}
        return _DEFAULT_PARTS[self.architecture] | given

    def check_parts(self) -> None:
        """Refuse parts that the architecture cannot have, and settings of parts that it does not have."""
        parts = self.parts()
        for name, (part, choices) in REQUIRED_PART.items():
            if parts[part] not in choices:
                refuse_unused(self, name, f"{flag(part)} {' or '.join(choices)}")
        if self.architecture != "multi_decoder":
            if parts["decoder"] == "fusion":
                raise UserError(f"--architecture {self.architecture} needs --decoder prompt or gate, and not fusion.")
            return
        if self.task_statistics is not None:
            raise UserError("The multi-decoder has a BatchNorm for each task. Leave out --task-statistics.")
        if parts["prompts"] or self.decoder_prompts or parts["adapter"] != "none" or parts["decoder"] == "gate":
            raise UserError(
                "The multi-decoder encodes once for all tasks, so it takes no --prompts, --decoder-prompts, --adapter "
                "or --decoder gate. Leave them out, or choose --architecture pgt or tit."
            )
