"""The training scripts that the shared promises are tested on. A method joins by adding a row."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Method:
    script: str
    tiny: str
    """Flags that make a step take milliseconds."""
    dropout: str
    """Flags that make the network itself draw random numbers."""


METHODS = [
    Method(
        "pretrain_clove",
        tiny="--backbone test_resnet --image-size 32 --output-stride 8 --local-crops 2 --projector-width 32 "
        "--embedding-size 16 --attention-heads 2",
        dropout="--attention-dropout 0.2",
    ),
]
