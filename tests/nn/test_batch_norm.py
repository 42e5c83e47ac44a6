"""On one process the shared BatchNorm is torch's. training/test_processes.py covers several."""

from copy import deepcopy

import pytest
import torch
from timm.layers import BatchNormAct2d
from torch import nn
from torch.testing import assert_close

from ssl_models.nn.batch_norm import CrossProcessBatchNorm, share_batch_norm


@pytest.mark.parametrize("half", [False, True], ids=["float32", "bf16"])
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.compiled)], ids=["eager", "compiled"])
def test_outputs_gradients_and_statistics_are_torchs(compiled, half):
    torch.manual_seed(0)
    theirs = nn.Sequential(nn.Conv2d(3, 4, 3), BatchNormAct2d(4), nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4, affine=False))
    share_batch_norm(ours := deepcopy(theirs), processes=1)
    assert isinstance(ours[1], CrossProcessBatchNorm)
    images, direction, found = torch.randn(4, 3, 8, 8), torch.randn(4, 4, 4, 4), []
    for model in (theirs, torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours):
        with torch.autocast("cpu", enabled=half):
            output = model(images)
        (output * direction).mean().backward()
        found.append([output, *(x.grad for x in model.parameters()), *model.buffers()])
    assert_close(*found, rtol=0.02 if half else 1e-5, atol=0.005 if half else 1e-5)
