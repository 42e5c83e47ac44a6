"""Frames that say nothing of which video they are in, such as plain colours and title cards.

They are known by their likeness to cards that are drawn here, and sent through the store's backbone.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from ssl_models.core.errors import check_format_version
from ssl_models.core.storage import write_atomically
from ssl_models.video.features.shards import FORMAT_VERSION
from ssl_models.weights.files import read_metadata, read_weights

_PLAIN_COLOURS = ("black", "#101010", "#404040", "gray", "white", "blue", "green", "red")
_GROUNDS_AND_INKS = (
    ("black", "white"),
    ("white", "black"),
    ("black", "yellow"),
    ("navy", "white"),
    ("maroon", "white"),
    ("#206040", "white"),
)
_TEXTS = (("THE END", 7), ("Part two\nof the series", 11), ("Thanks for watching\nand see you\nnext week, 2024", 18))
"""Each with the number that the frame's side is divided by to give the size of its letters."""
_LOWEST_BLANK_COSINE = 0.7
"""Title cards reach 0.8 with a drawn card, and dark scenes 0.6."""
_HIGHEST_BLANK_COSINE = 0.98
_TYPICAL_QUANTILE = 0.4


def draw_cards(size: int) -> Tensor:
    """Return (N, 3, size, size) uint8 pictures of plain colours and of titles."""
    cards = [Image.new("RGB", (size, size), colour) for colour in _PLAIN_COLOURS]
    for ground, ink in _GROUNDS_AND_INKS:
        for text, divisor in _TEXTS:
            card = Image.new("RGB", (size, size), ground)
            font = ImageFont.load_default(max(size / divisor, 4))
            ImageDraw.Draw(card).text((size / 2, size / 2), text, ink, font, anchor="mm", align="center")
            cards.append(card)
    return torch.from_numpy(np.array(cards)).permute(0, 3, 1, 2)


@dataclass(frozen=True)
class Background:
    """What the frames of a collection have that tells no video from another."""

    cards: Tensor
    """(N, D): the drawn cards as unit rows, less `centre`."""
    centre: Tensor
    """(D,): what all unit frames share. It is zero for whitened features."""
    blank_cosine: float
    """From this cosine with a card, a frame is blank."""

    @classmethod
    def unknown(cls, width: int) -> "Background":
        """Return the background by which no frame is blank, for features whose backbone is not at hand."""
        return cls(torch.zeros(1, width), torch.zeros(width), _LOWEST_BLANK_COSINE)

    @classmethod
    def fit(cls, cards: Tensor, samples: list[Tensor], is_whitened: bool) -> "Background":
        """Return the background, given the unit rows of the drawn cards and of a few frames of some videos."""
        if is_whitened:
            centre = torch.zeros(cards.shape[1], device=cards.device)
        else:  # With the centre left in, all frames would be alike.
            centre = torch.stack([rows.mean(0) for rows in (*samples, cards)]).mean(0)
        cards = F.normalize(cards - centre)
        # With weak features, or in a collection of slides, most frames are like the cards.
        typical = (F.normalize(torch.cat(samples) - centre) @ cards.T).amax(1).quantile(_TYPICAL_QUANTILE)
        blank_cosine = ((1 + typical) / 2).clamp(_LOWEST_BLANK_COSINE, _HIGHEST_BLANK_COSINE)
        return cls(cards, centre, float(blank_cosine))

    @classmethod
    def read(cls, file: Path, device: torch.device) -> "Background":
        """Read what `write` wrote, onto `device`."""
        check_format_version(read_metadata(file).get("format_version"), FORMAT_VERSION, file)
        tensors = read_weights(file)[0]
        return cls(tensors["cards"].to(device), tensors["centre"].to(device), float(tensors["blank"]))

    def write(self, file: Path) -> None:
        """Write a safetensors file, atomically."""
        tensors = {"cards": self.cards, "centre": self.centre, "blank": torch.tensor(self.blank_cosine)}
        on_host = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        write_atomically(file, safetensors.torch.save(on_host, {"format_version": str(FORMAT_VERSION)}))
