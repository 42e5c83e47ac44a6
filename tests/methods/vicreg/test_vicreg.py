import pytest
import torch
from lightly.loss import VICRegLoss
from torch.testing import assert_close

from ssl_models.core.settings.fields import build
from ssl_models.methods.vicreg.build import set_up_vicreg
from ssl_models.methods.vicreg.config import VicregConfig, VicregModelConfig
from ssl_models.methods.vicreg.loss import vicreg_loss


@pytest.mark.parametrize(("rows", "width"), [(2, 3), (8, 32), (32, 8), (16, 16)])
@pytest.mark.parametrize("weights", [(25, 25, 1), (1, 2, 3)])
def test_the_loss_and_its_gradient_are_lightlys(rows, width, weights):
    torch.manual_seed(0)
    views = (torch.randn(2, rows, width, dtype=torch.float64) * torch.linspace(0.2, 2, width) + 1).requires_grad_()
    config = VicregModelConfig(invariance_weight=weights[0], variance_weight=weights[1], covariance_weight=weights[2])
    ours, theirs = vicreg_loss(*views, config)["loss"], VICRegLoss(*weights)(*views)
    assert_close(ours, theirs, rtol=1e-12, atol=0)
    assert_close(*(torch.autograd.grad(loss, views) for loss in (ours, theirs)), rtol=0, atol=1e-10)


def test_half_precision_embeddings_do_not_overflow():
    views = (30 * torch.randn(2, 8, 512)).half()
    with torch.autocast("cpu", torch.float16):
        found = vicreg_loss(*views, VicregModelConfig())
    assert_close(found, vicreg_loss(*views.float(), VicregModelConfig()))


@pytest.mark.parametrize(("optimizer", "rate"), [("lars", 4), ("sgd", 0.03)])
def test_the_default_rate_suits_the_optimizer(optimizer, rate):
    settings = {"optimizer": optimizer, "backbone": "test_resnet", "projector_widths": (8,)}
    resolved = set_up_vicreg(build(VicregConfig, settings)).config
    assert resolved.optimizer.base_learning_rate == rate
