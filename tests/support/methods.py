"""The training scripts that the shared promises are tested on. A method joins by adding a row."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Method:
    script: str
    tiny: str
    """Flags that make a step take milliseconds."""
    dropout: str
    """Flags that make the network itself draw random numbers."""
    score: str
    """Its score that needs no labels."""
    step_graphs: int
    """What a step of two micro-batches compiles, the views included."""
    bf16_error: float
    """The most that bf16 may change its first loss."""


METHODS = [
    Method(
        "pretrain_clove",
        tiny="--backbone test_resnet --image-size 32 --output-stride 8 --local-crops 2 --projector-width 32 "
        "--embedding-size 16 --attention-heads 2",
        dropout="--attention-dropout 0.2",
        score="dense_match",
        step_graphs=2,
        bf16_error=0.1,
    ),
    Method(
        "pretrain_barlow_twins",
        tiny="--backbone test_resnet --image-size 32 --output-stride 16 --projector-widths 32 16",
        dropout="--drop-path 0.3",
        score="view_match",
        step_graphs=3,
        bf16_error=0.5,
    ),
]
