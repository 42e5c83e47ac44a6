"""Images for someone's own code: one prepared for inference, or a batch for the views."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike, fspath

import torch
from PIL import Image
from torch import Tensor

from ssl_models.data.batches import BatchPacker, ImageBatch
from ssl_models.data.decode import BrokenImage, decode, prepare
from ssl_models.data.folders import read_file
from ssl_models.data.views import CentreView
from ssl_models.errors import UserError
from ssl_models.preprocessing import Preprocessing, canvas_for

ImageLike = Image.Image | str | PathLike[str]


def pack_images(images: Sequence[ImageLike], side: int = 512, keys: Sequence[int] | None = None) -> ImageBatch:
    """A batch for `RandomViews`. It serves as a DataLoader's `collate_fn`.

    Args:
        images: Pillow images or files, of any sizes.
        side: Images with a longer side are shrunk. The views' cost grows with its square.
        keys: One integer for each image, which decides its views. Unset: drawn from torch's generator.
    """
    if keys is not None and len(keys) != len(images):
        raise UserError(f"keys has {len(keys)} values, for {len(images)} images. Give one for each.")
    packer = BatchPacker(side)
    for image in images:
        try:
            packer.add(
                prepare(image.copy(), side)
                if isinstance(image, Image.Image)
                else decode(read_file(fspath(image)), side)[0]
            )
        except BrokenImage as error:
            raise UserError(f"Cannot read {image}: {error}.") from None
    return packer.finish(torch.randint(2**62, (len(images),)).numpy() if keys is None else keys)


@dataclass(frozen=True)
class Preprocess:
    """A Pillow image or a file -> (3, S, S), exactly as evaluate_backbone and embed_images prepare it."""

    preprocessing: Preprocessing

    def __call__(self, image: ImageLike) -> Tensor:
        batch = pack_images([image], canvas_for(self.preprocessing.image_size), keys=[0])
        return CentreView(self.preprocessing)(batch)[0].contiguous()
