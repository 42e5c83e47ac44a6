"""Drawn frames that say nothing of which video they are in: plain colours and title cards."""

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

_PLAIN = ("black", "#101010", "#404040", "gray", "white", "blue", "green", "red")
_TITLES = (
    ("black", "white"),
    ("white", "black"),
    ("black", "yellow"),
    ("navy", "white"),
    ("maroon", "white"),
    ("#206040", "white"),
)
_TEXTS = (("THE END", 7), ("Part two\nof the series", 11), ("Thanks for watching\nand see you\nnext week, 2024", 18))
"""Each with the share of the frame's side that its letters take, as a divisor."""


def draw_cards(size: int) -> Tensor:
    """(N, 3, size, size) uint8."""
    cards = [Image.new("RGB", (size, size), colour) for colour in _PLAIN]
    for ground, ink in _TITLES:
        for text, divisor in _TEXTS:
            cards.append(Image.new("RGB", (size, size), ground))
            font = ImageFont.load_default(max(size / divisor, 4))
            ImageDraw.Draw(cards[-1]).text((size / 2, size / 2), text, ink, font, "mm", align="center")
    return torch.from_numpy(np.array(cards)).permute(0, 3, 1, 2)
