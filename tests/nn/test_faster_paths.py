"""Each faster or leaner way to compute gives what the plain one does."""

import copy
import io

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.files import picture
from support.processes import in_processes
from torch import nn
from torch.testing import assert_close

from ssl_models.data.images import Images
from ssl_models.data.loading import device_jpeg
from ssl_models.data.loading.device_jpeg import JpegReader, as_plain_jpeg
from ssl_models.data.loading.loader import load_batches
from ssl_models.data.loading.readers import BatchReader
from ssl_models.data.stores import MemoryStore
from ssl_models.nn.batch_norm import CrossProcessBatchNorm, share_batch_norm
from ssl_models.nn.blocks import find_blocks, recompute_in_backward
from ssl_models.nn.fusion import FoldedStem, fold_stems

CPU = torch.device("cpu")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(in_process=True))])
@given(st.integers(1, 8), st.integers(1, 4), st.integers(0, 3), st.integers(8, 21), st.integers(8, 21), st.booleans())
def test_a_folded_stem_gives_the_plain_output_and_gradient(device, kernel, stride, padding, height, width, bias):
    torch.manual_seed(0)
    plain = nn.Conv2d(3, 5, kernel, stride, padding, bias=bias).to(device, torch.float64)
    folded, images = copy.deepcopy(plain), torch.randn(2, 3, height, width).to(plain.weight)
    fold_stems(folded)
    assert isinstance(folded, FoldedStem)
    outputs = [layer(images) for layer in (plain, folded)]
    for output in outputs:
        output.square().sum().backward()
    assert_close(*outputs)
    assert_close(folded.weight.grad, plain.weight.grad)
    assert_close(folded.state_dict(), plain.state_dict())


def test_only_plain_rgb_convolutions_are_folded():
    others = [{"groups": 3}, {"dilation": 2}, {"padding": "same"}, {"stride": (1, 2)}, {"padding_mode": "reflect"}]
    model = nn.Sequential(nn.Conv2d(4, 3, 3), *(nn.Conv2d(3, 3, 3, **options) for options in others))
    fold_stems(model)
    assert {type(layer) for layer in model} == {nn.Conv2d}


@pytest.mark.parametrize(
    ("name", "blocks"),
    [("resnet50", 16), ("convnext_tiny", 18), ("vit_tiny_patch16_224", 12), ("vgg11", 0)],
)
def test_blocks_are_found(name, blocks):
    with torch.device("meta"):
        model = timm.create_model(name)
    assert len(find_blocks(model)) == blocks


def test_recomputed_blocks_keep_less_and_give_the_same_gradients_and_statistics():
    def train(model):
        kept = []
        torch.manual_seed(1)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
            loss = sum(model.layer2(torch.randn(8, 64, side, side)).square().sum() for side in (32, 16))
        loss.backward()
        return sum(kept), [x.grad for x in model.layer2.parameters()], model.state_dict()

    plain = timm.create_model("resnet18", drop_path_rate=0.5, zero_init_last=False)
    lean = copy.deepcopy(plain)
    for block in find_blocks(lean):
        recompute_in_backward(block)
    (more, *expected), (less, *found) = train(plain), train(lean)
    assert less < more / 2
    assert_close(found, expected, rtol=0, atol=0)


def _count_collectives(rank, processes):
    from collectives import collectives_in

    model = timm.create_model("test_resnet")
    share_batch_norm(model, processes)
    widths = [layer.num_features for layer in model.modules() if isinstance(layer, CrossProcessBatchNorm)]
    with torch.profiler.profile(record_shapes=True) as trace:
        model(torch.randn(2, 3, 32, 32)).sum().backward()
    assert sorted(collectives_in(trace)) == sorted(
        (name, 4 * rows * width) for width in widths for name, rows in (("all_gather", 3), ("all_reduce", 2))
    )


@pytest.mark.distributed
def test_batch_norm_takes_one_collective_for_each_layer_in_each_direction():
    in_processes(2, _count_collectives)


def encoded(seed, size=(40, 30), mode="RGB", format="JPEG", **options):
    picture(seed).resize(size).convert(mode).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def in_memory(files):
    store = MemoryStore(map(str, range(len(files))), files.__getitem__)
    return Images.with_class_names(store, np.arange(len(files)), [None] * len(files))


def turned():
    (exif := Image.Exif())[274] = 6
    return exif


@pytest.mark.parametrize("workers", [0, 1, 2])
def test_batches_that_are_held_outlast_a_workers_reuse_of_its_buffers(workers):
    images = in_memory([encoded(seed, (8 + seed, 30)) for seed in range(40)])
    requests = [(np.array([index, 39 - index // 2]),) * 2 for index in range(40)]
    held = list(load_batches(BatchReader(images, None, 64, True), requests, workers, CPU))
    assert_close(
        [x.pixels for x in held], [BatchReader(images, None, 64, True)[request].pixels for request in requests]
    )


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(real="the stub decodes no JPEG"))]
)
def test_the_device_decodes_plain_jpegs_and_pillow_all_else(device):
    plain = [encoded(0), encoded(1, (33, 47), subsampling=0)]
    others = [encoded(2, exif=turned()), encoded(3, progressive=True), encoded(4, mode="CMYK"), encoded(5, mode="L")]
    others += [encoded(6, (90, 30)), encoded(7, format="PNG"), plain[0][:-200], b"\xff\xd8 no image \xff\xd9"]
    assert [as_plain_jpeg(file, 64) is not None for file in plain + others] == [True] * 2 + [False] * 8
    images, device = in_memory(plain + others), torch.device(device)
    requests = [(np.array(indices),) * 2 for indices in ([2, 0, 3, 4, 5, 6, 1, 7, 8, 9], [0, 1], [6, 7])] * 3
    reader = JpegReader(images, None, 64, None)
    for found, request in zip(list(load_batches(reader, requests, 1, device, reader.complete)), requests, strict=True):
        expected = BatchReader(images, None, 64, True)[request]
        assert (found.indices, found.broken) == (expected.indices, expected.broken)
        assert_close(found.sizes.cpu(), expected.sizes)
        # nvJPEG enlarges the colour planes by another rule.
        assert (found.pixels.cpu().float() - expected.pixels).abs().mean() < (3 if device.type == "cuda" else 0.1)


def test_pillow_takes_over_where_the_devices_decoder_fails(monkeypatch):
    def refuse(*_):
        raise RuntimeError("nvjpegDecodeBatched failed")

    monkeypatch.setattr(device_jpeg, "decode_jpeg", refuse)
    whole = encoded(0)
    images = in_memory([whole, whole.replace(b"\xff\xc4\x00\x1f\x00\x00", b"\xff\xc4\x00\x1f\x00\xff")])
    reader, request = JpegReader(images, None, 64, None), (np.arange(2),) * 2
    batch = reader.complete(reader[request])
    first, second = batch.canvas()[:, :, :30, :40]
    assert_close(first, torch.tensor(np.array(Image.open(io.BytesIO(whole)))).permute(2, 0, 1))
    assert (second.unique().tolist(), list(batch.broken)) == ([128], ["1"])
