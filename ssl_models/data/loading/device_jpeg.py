"""JPEG decoding on the GPU. The workers send plain JPEGs as files, and decode all other images with Pillow."""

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

from ssl_models.core.preprocessing import ValueMap
from ssl_models.data.formats.photos import BrokenImage, decode
from ssl_models.data.images import Images
from ssl_models.data.loading.batches import ImageBatch, Outbox
from ssl_models.data.loading.readers import BatchReader
from ssl_models.data.pixels.levels import Decoded, decode_as
from ssl_models.data.stores import Rows

_JPEG_START = b"\xff\xd8"
_JPEG_END = b"\xff\xd9"
_CHANNELS = 3
_MID_GREY = 128

_decoding_stream = cache(torch.cuda.Stream)


class Jpeg(NamedTuple):
    """A file that the device will decode, with the size that its header gives."""

    content: bytes
    height: int
    width: int


class ImageLayout(NamedTuple):
    """The size of one image of an `EncodedBatch`, and where it is."""

    height: int
    width: int
    encoded_bytes: int
    """Its length in the batch's `files`, or 0 for an image that is in its `pixels`."""

    @property
    def decoded_bytes(self) -> int:
        """Its length in the batch's `pixels`, or 0 for an image that is in its `files`."""
        return 0 if self.encoded_bytes else _CHANNELS * self.height * self.width


@dataclass(frozen=True, kw_only=True)
class EncodedBatch(ImageBatch):
    """A batch whose plain JPEGs are still files. Its `pixels` hold only the other images."""

    files: tuple[Tensor]
    """The JPEGs end to end. They are in a tuple so that they stay on the host, where the decoder wants them."""
    layout: list[ImageLayout]


class JpegReader(BatchReader):
    """Reads training batches in two halves: the workers give an `EncodedBatch`, and `complete` decodes its files."""

    def __init__(self, images: Images, value_map: ValueMap | None, side: int, spare_pairs: Rows | None) -> None:
        super().__init__(images, value_map, side, replace=True, spare_pairs=spare_pairs)
        self._files = Outbox(in_turns=True)
        self._layout: list[ImageLayout] = []

    def read(self, index: int) -> Jpeg | Decoded:
        content = self.images.read(index)
        jpeg = as_plain_jpeg(content, self.packer.side)
        if jpeg is not None:
            return jpeg
        image, _ = decode_as(content, self.packer.value_map, self.packer.side)
        return image

    def add(self, decoded: Jpeg | Decoded, key: int) -> None:
        if isinstance(decoded, Jpeg):
            self._files.append(decoded.content)
            encoded_bytes = len(decoded.content)
        else:
            self.packer.add(decoded)
            encoded_bytes = 0
        self._layout.append(ImageLayout(decoded.height, decoded.width, encoded_bytes))

    def finish(self, keys: list[int], indices: list[int], broken: dict[str, str]) -> EncodedBatch:
        layout = self._layout
        self._layout = []
        sizes = torch.tensor([(image.height, image.width) for image in layout])
        batch = replace(super().finish(keys, indices, broken), sizes=sizes)
        return EncodedBatch(**vars(batch), files=(self._files.send(),), layout=layout)

    def complete(self, batch: EncodedBatch) -> ImageBatch:
        """Return the batch with all its pixels. The training process calls this before it takes another batch."""
        files = batch.files[0].split([image.encoded_bytes for image in batch.layout])
        spare_row_bytes = _CHANNELS * batch.side
        pixels = list(batch.pixels.split([*(image.decoded_bytes for image in batch.layout), spare_row_bytes]))
        positions = [position for position, file in enumerate(files) if len(file)]
        broken = dict(batch.broken)
        try:
            images = decode_on([files[position] for position in positions], batch.pixels.device) if positions else []
            for position, image in zip(positions, images, strict=True):
                pixels[position] = image.permute(1, 2, 0).flatten()
        except RuntimeError:  # One bad file fails them all.
            for position in positions:
                pixels[position] = self._decode_with_pillow(batch, position, files[position], broken)
        return replace(batch, pixels=torch.cat(pixels), broken=broken)

    def _decode_with_pillow(self, batch: EncodedBatch, position: int, file: Tensor, broken: dict[str, str]) -> Tensor:
        """Return one file's flat pixels on the batch's device. A broken one becomes grey, and is noted in `broken`."""
        try:
            image, _ = decode(file.numpy().tobytes(), batch.side)
            pixels = np.array(image)
        except BrokenImage as error:
            broken[self.images.name(batch.indices[position])] = f"{error}; it counts as a grey image"
            layout = batch.layout[position]
            pixels = np.full((layout.height, layout.width, _CHANNELS), _MID_GREY, np.uint8)
        return torch.from_numpy(pixels).flatten().to(batch.pixels.device)


def as_plain_jpeg(content: bytes, longest: int) -> Jpeg | None:
    """Return the file if it is a whole, upright, baseline colour JPEG with no side above `longest`.

    Only its header is read.
    """
    if not (content.startswith(_JPEG_START) and content.endswith(_JPEG_END)):
        return None
    # A file that fails here goes to Pillow's decoder, which says what is wrong with it.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        image = Image.open(io.BytesIO(content), formats=["JPEG"])
        is_plain_colour = image.format == "JPEG" and image.mode == "RGB" and "jfif" in image.info
        is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        is_baseline = "progressive" not in image.info
        if is_plain_colour and is_upright and is_baseline and max(image.size) <= longest:
            return Jpeg(content, image.height, image.width)
    return None


def decode_on(files: list[Tensor], device: Any) -> list[Tensor]:
    """Decode JPEG files, which are on the host, to (3, H, W) uint8 images on `device`.

    On a GPU torchvision allocates on the current stream, and writes on a private one that waits for nothing. Memory
    freed on the training stream may still be read by queued kernels, so the images come from an idle stream's.
    """
    with warnings.catch_warnings(action="ignore"):  # torchvision 0.29 deprecates its decoder.
        if device.type != "cuda":
            return decode_jpeg(files, ImageReadMode.RGB, device)
        training_stream = torch.cuda.current_stream(device)
        idle_stream = _decoding_stream(device)
        with torch.cuda.stream(idle_stream):
            images = decode_jpeg(files, ImageReadMode.RGB, device)
    training_stream.wait_stream(idle_stream)
    for image in images:
        # The next batch gets this memory only once the training stream has read it.
        image.record_stream(training_stream)
    return images
