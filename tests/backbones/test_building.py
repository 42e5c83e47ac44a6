import pytest
import torch
import torchvision

from ssl_models.backbones.building import check_stride, create_backbone, fit_stride
from ssl_models.backbones.spec import BackboneSpec
from ssl_models.core.errors import UserError


def map_shape(spec, size=224):
    with torch.device("meta"):
        return tuple(create_backbone(spec).eval().forward_features(torch.empty(1, 3, size, size)).shape[1:3])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "width"),
    [(f"resnet{depth}{form}", 512 if depth < 50 else 2048) for depth in (18, 34, 50, 101, 152) for form in ("", "d")]
    + [("resnet50x2", 4096), ("resnext101_32x8d", 2048), ("resnext152_32x8d", 2048), ("convnext_tiny", 768)],
)
def test_every_published_form_gives_a_7x7_map(name, width):
    assert map_shape(fit_stride(BackboneSpec(name=name), 224)) == (width, 7)


def test_the_wide_resnet_is_twice_as_wide_throughout():
    with torch.device("meta"):
        plain, wide = (create_backbone(BackboneSpec(name=name)).state_dict() for name in ("resnet50", "resnet50x2"))
    assert {name: len(x) for name, x in wide.items() if x.ndim} == {n: 2 * len(x) for n, x in plain.items() if x.ndim}


def test_a_resnet_has_torchvisions_layout_and_the_papers_first_weights():
    backbone, theirs = create_backbone(BackboneSpec(name="resnet18")), torchvision.models.resnet18()
    theirs.fc = torch.nn.Identity()
    theirs.load_state_dict(backbone.state_dict())
    assert not backbone.layer3[1].bn2.weight.any()
    assert backbone.layer3[0].conv1.weight.std().item() == pytest.approx((2 / (256 * 9)) ** 0.5, rel=0.02)


@pytest.mark.parametrize(
    ("name", "small_stem", "size", "stride"),
    [
        ("resnet18", False, 128, 16),
        ("resnet18", False, 64, 8),
        ("resnet18", False, 32, 8),
        ("resnet18", True, 32, 4),
        ("resnet18d", True, 64, 8),
        ("convnext_atto", False, 64, 8),
        ("convnext_atto", True, 32, 4),
    ],
)
def test_the_stride_follows_the_image_size(name, small_stem, size, stride):
    spec = fit_stride(BackboneSpec(name=name, small_stem=small_stem), size)
    assert spec.output_stride == stride
    assert map_shape(spec, size)[1] == size // stride


def test_a_dilated_last_stage():
    assert map_shape(BackboneSpec(name="resnet50", output_stride=16)) == (2048, 14)


@pytest.mark.parametrize(("name", "stride"), [("resnet18", 4), ("resnet18", 12), ("densenet121", 16)])
def test_a_stride_that_the_backbone_lacks_is_refused(name, stride):
    with pytest.raises(UserError, match="--output-stride"):
        check_stride(BackboneSpec(name=name, output_stride=stride))
