"""JPEG decoding on the GPU: the workers send plain JPEGs as files. Pillow decodes all other images."""

import io
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor
from torchvision.io import ImageReadMode, decode_jpeg

from ssl_models.data.formats.photos import BrokenImage, decode
from ssl_models.data.images import Images, Rows
from ssl_models.data.loading.batches import ImageBatch, Outbox
from ssl_models.data.loading.readers import BatchReader
from ssl_models.data.pixels.levels import Decoded, decode_as

_START, _END = b"\xff\xd8", b"\xff\xd9"
_GREY = 128


class Jpeg(NamedTuple):
    content: bytes
    height: int
    width: int


def as_plain_jpeg(content: bytes, longest: int) -> Jpeg | None:
    """If it is a whole, upright, baseline colour JPEG that needs no shrinking. Only its header is read."""
    if content.startswith(_START) and content.endswith(_END):
        with suppress(Exception), warnings.catch_warnings(action="ignore"):  # `decode` says what is wrong.
            image = Image.open(io.BytesIO(content), formats=["JPEG"])
            is_plain = (image.format, image.mode) == ("JPEG", "RGB") and "jfif" in image.info
            is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
            if is_plain and is_upright and "progressive" not in image.info and max(image.size) <= longest:
                return Jpeg(content, image.height, image.width)
    return None


_decoding_stream = cache(torch.cuda.Stream)


def decode_on(files: list[Tensor], device: Any) -> list[Tensor]:
    """(3, H, W) images.

    On a GPU torchvision allocates on the current stream, and writes on a private one that waits for nothing. Memory
    freed on the training stream may still be read by queued kernels, so the images come from an idle stream's.
    """
    with warnings.catch_warnings(action="ignore"):  # torchvision 0.29 deprecates its decoder.
        if device.type != "cuda":
            return decode_jpeg(files, ImageReadMode.RGB, device)
        compute, idle = torch.cuda.current_stream(device), _decoding_stream(device)
        with torch.cuda.stream(idle):
            images = decode_jpeg(files, ImageReadMode.RGB, device)
    compute.wait_stream(idle)
    for image in images:
        image.record_stream(compute)  # The next batch gets this memory only once the training stream has read it.
    return images


@dataclass(frozen=True, kw_only=True)
class EncodedBatch(ImageBatch):
    """Its `pixels` lack those of the JPEGs."""

    files: tuple[Tensor]
    """The JPEGs end to end. In a tuple, so that they stay on the host, where the decoder wants them."""
    layout: list[tuple[int, int, int]]
    """Each image's height, width and length in `files`, which is 0 for one in `pixels`."""


class JpegReader(BatchReader):
    def __init__(self, images: Images, side: int, spare_pairs: Rows | None) -> None:
        super().__init__(images, side, replace=True, spare_pairs=spare_pairs)
        self._files, self._layout = Outbox(in_turns=True), list[tuple[int, int, int]]()

    def read(self, index: int) -> Jpeg | Decoded:
        content = self.images.read(index)
        return as_plain_jpeg(content, self.packer.side) or decode_as(content, self.images.values, self.packer.side)[0]

    def add(self, decoded: Jpeg | Decoded, key: int) -> None:
        if isinstance(decoded, Jpeg):
            self._files.append(decoded.content)
        else:
            self.packer.add(decoded)
        self._layout.append((decoded.height, decoded.width, len(decoded.content) if isinstance(decoded, Jpeg) else 0))

    def finish(self, keys: list[int], indices: list[int], broken: dict[str, str]) -> EncodedBatch:
        layout, self._layout = self._layout, []
        packed = replace(super().finish(keys, indices, broken), sizes=torch.tensor(layout)[:, :2].contiguous())
        return EncodedBatch(**vars(packed), files=(self._files.send(),), layout=layout)

    def complete(self, batch: EncodedBatch) -> ImageBatch:
        """In the training process, before it takes another batch."""
        files, broken = batch.files[0].split([length for *_, length in batch.layout]), dict(batch.broken)
        places = [place for place, file in enumerate(files) if len(file)]
        parts = list(batch.pixels.split([*(3 * h * w * (not n) for h, w, n in batch.layout), 3 * batch.side]))
        try:
            decoded = decode_on([files[place] for place in places], batch.pixels.device) if places else []
            for place, image in zip(places, decoded, strict=True):
                parts[place] = image.permute(1, 2, 0).flatten()
        except RuntimeError:  # One bad file fails them all.
            for place in places:
                try:
                    pixels = np.array(decode(files[place].numpy().tobytes(), batch.side)[0])
                except BrokenImage as error:
                    broken[self.images.name(batch.indices[place])] = f"{error}; it counts as a grey image"
                    pixels = np.full((*batch.layout[place][:2], 3), _GREY, np.uint8)
                parts[place] = torch.from_numpy(pixels).flatten().to(batch.pixels.device)
        return replace(batch, pixels=torch.cat(parts), broken=broken)
