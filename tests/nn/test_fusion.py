"""The regrouped norms give the plain network's values and gradients, and move fewer bytes."""

from copy import deepcopy

import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support.gpu import call_on_stub
from support.processes import in_processes
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import nn
from torch.testing import assert_close

from ssl_models.backbones.building import create_backbone
from ssl_models.backbones.spec import VGGFACE2, BackboneSpec
from ssl_models.nn.batch_norm import normalize_globally, share_batch_norm
from ssl_models.nn.fusion import fuse_norms


@given(st.integers(1, 9), st.integers(2, 9), st.sampled_from(["relu", "relu_and_pool"]), st.integers(0, 99))
def test_norm_relu_and_pool_at_any_size_with_equal_pixels_and_scales_of_any_sign(height, width, then, seed):
    torch.manual_seed(seed)
    x = torch.randint(-2, 3, (3, 4, height, width)).double()
    weight, bias = torch.tensor([1.5, -0.7, 0, 0]).double(), torch.tensor([0.1, 0.3, 0.2, 0]).double()
    inputs = [tensor.requires_grad_() for tensor in (x, weight, bias)]
    plain = F.batch_norm(x, None, None, weight, bias, training=True).relu()
    plain = plain if then == "relu" else F.max_pool2d(plain, 3, 2, 1)
    fused, direction = normalize_globally(*inputs, 1e-5, 1, then)[0], torch.randn_like(plain)
    assert_close(fused, plain, rtol=0, atol=1e-12)
    assert_close(*(torch.autograd.grad(y, inputs, direction) for y in (fused, plain)), rtol=0, atol=1e-10)


def small_resnet(block, **options):
    """Its scales have both signs."""
    torch.manual_seed(0)
    resnet = ResNet(block, (1, 1, 1, 1), channels=(4, 4, 4, 4), num_classes=0, **options)
    for parameter in resnet.parameters():
        if parameter.ndim == 1:
            nn.init.normal_(parameter)
    return resnet.to(torch.float64, memory_format=torch.channels_last)


def _compare_with_plain(rank, processes, block, options, backend):
    plain = small_resnet(block, **options)
    plain.layer3 = plain.layer4 = nn.Identity()  # Each layer takes the compiler seconds.
    plain.layer2 = nn.Identity() if backend == "inductor" else plain.layer2
    fused, images = deepcopy(plain), torch.randn(4, 3, 34, 40).double().contiguous(memory_format=torch.channels_last)
    if processes > 1:
        share_batch_norm(fused, processes)
    fuse_norms(fused)
    torch.compiler.reset()
    expected = plain(images)
    found = torch.compile(fused, backend=backend, fullgraph=True)(images.chunk(processes)[rank])
    for features in (expected, found):
        features.square().sum().backward()
    for parameter in fused.parameters() if processes > 1 else ():
        torch.distributed.all_reduce(parameter.grad)
    assert_close(found, expected.chunk(processes)[rank], rtol=0, atol=1e-10)
    assert_close(
        *({name: x.grad for name, x in net.named_parameters()} for net in (fused, plain)), rtol=1e-9, atol=1e-9
    )
    assert list(fused.state_dict()) == list(plain.state_dict())
    assert_close(fused.state_dict(), plain.state_dict(), rtol=0, atol=1e-10)
    with torch.no_grad():
        assert_close(*(net.eval().forward_intermediates(images) for net in (fused, plain)))
        assert_close(fused(images), plain(images))


@pytest.mark.slow
@pytest.mark.compiled
@pytest.mark.parametrize(
    ("processes", "block", "options", "backend"),
    [
        (1, BasicBlock, {"stem_type": "deep", "stem_width": 4}, "aot_eager"),
        (1, BasicBlock, {}, "inductor"),
        pytest.param(2, Bottleneck, {}, "aot_eager", marks=pytest.mark.distributed),
        pytest.param(2, Bottleneck, {}, "inductor", marks=[pytest.mark.distributed, pytest.mark.slow]),
    ],
)
def test_a_compiled_resnet_equals_the_plain_one(processes, block, options, backend):
    in_processes(processes, _compare_with_plain, block, options, backend)


@pytest.mark.parametrize(
    "create",
    [
        lambda: create_backbone(BackboneSpec(name=VGGFACE2)),
        lambda: create_backbone(BackboneSpec(name="resnet18", small_stem=True)),
        lambda: timm.create_model("resnetblur18"),
        lambda: timm.create_model("seresnet18", act_layer=nn.SiLU),
        lambda: timm.create_model("resnet10t", drop_block_rate=0.5),
    ],
    ids=["another pool", "no pool", "blurred pool", "SiLU", "DropBlock"],
)
def test_other_forms_of_resnet_keep_their_function(create):
    plain, images = create().double(), torch.randn(2, 3, 64, 64).double()
    for layer in plain.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.ones_(layer.weight)
    fuse_norms(fused := deepcopy(plain))
    outputs = [(torch.manual_seed(0), net.forward_features(images))[1] for net in (fused, plain)]
    assert_close(*outputs)


def _count_bytes():
    from stub_gpu import ledger

    def count(fuses):
        resnet = ResNet(BasicBlock, (3, 1, 1, 1), num_classes=0).to("cuda", memory_format=torch.channels_last)
        resnet.layer2 = resnet.layer3 = resnet.layer4 = nn.Identity()
        if fuses:
            fuse_norms(resnet)
        images = torch.zeros(64, 3, 224, 224, device="cuda").contiguous(memory_format=torch.channels_last)
        ledger.entries.clear()
        before = torch.cuda.memory_allocated()
        with torch.autocast("cuda", torch.bfloat16):
            features = torch.compile(lambda: resnet(images).sum())()
        kept = torch.cuda.memory_allocated() - before
        features.backward()
        return sum(work.bytes for work in ledger.entries if not work.flops), kept

    (plain, plain_kept), (fused, fused_kept) = count(False), count(True)
    assert fused < 0.87 * plain, (fused, plain)
    assert fused_kept < 1.001 * plain_kept, (fused_kept, plain_kept)  # The allocator rounds sizes up.


@pytest.mark.slow
@pytest.mark.stub
@pytest.mark.compiled
def test_inductor_moves_fewer_bytes_on_a_gpu_and_keeps_no_more_for_the_backward_pass():
    call_on_stub(_count_bytes, "--mode raw").succeeded()
