import copy
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import multitask_plain
import pytest
import timm
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from safetensors.torch import save_file
from support.processes import in_processes
from torch import nn
from torch.testing import assert_close

from ssl_models import Preprocessing, UserError
from ssl_models.backbones.building import create_backbone, fit_size
from ssl_models.backbones.spec import BackboneSpec
from ssl_models.core.settings.training import RunConfig
from ssl_models.dense.tasks import parse_tasks
from ssl_models.methods.multitask.loss import mean_counts
from ssl_models.methods.multitask.model import MultiTask, MultiTaskNetwork
from ssl_models.methods.multitask.network.pyramid import Pyramid
from ssl_models.methods.multitask.spec import NetworkSpec
from ssl_models.methods.multitask.start import load_start
from ssl_models.training.updates.updater import Updater
from ssl_models.weights.start import read_starting_weights

TASKS = parse_tasks(["rooms:classes=3", "normals", "edges", "depth"])
PLAIN = NetworkSpec(tasks=TASKS, image_size=(64, 96), canvas_size=200, decoder_width=8)
PGT = replace(PLAIN, conditional=True, prompts=3, decoder="prompt", decoder_prompts=2, decoder_heads=(2, 1))
PGT = replace(PGT, decoder_drop_path=0)
TIT = replace(PLAIN, conditional=True, adapter="mix", decoder="gate")
MICRO, PIXELS = BackboneSpec(name="swin_micro"), Preprocessing(image_size=64)


def stirred(network):
    """In float64, and far from the first weights, whose biases are zero and whose attention is flat."""
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return network.double()


def random_batch(count, tasks=TASKS):
    labels = {}
    for task in tasks:
        label = torch.randint(task.classes or 2, (count, task.label_channels, 64, 96)).double()
        labels[task.name] = label.masked_fill(torch.rand(count, 1, 64, 96) < torch.rand(count, 1, 1, 1), torch.nan)
    return torch.randn(count, 3, 64, 96).double(), labels


def gradients(network):
    return {name: parameter.grad for name, parameter in network.named_parameters()}


@pytest.mark.parametrize(
    "spec",
    [PGT, TIT, replace(TIT, adapter="none"), replace(TIT, task_statistics=True)],
    ids=["pgt", "tit", "plain encoder", "task statistics"],
)
def test_one_pass_for_all_tasks_equals_a_plain_pass_for_each(spec):
    torch.manual_seed(0)
    ours, (images, labels), turns = stirred(MultiTask(MICRO, spec)), random_batch(2), torch.tensor([2, 0, 3, 1])
    plain = copy.deepcopy(ours)
    losses = ours(images, labels, mean_counts(TASKS, [labels]).double(), turns)
    losses["loss"].backward()
    for task in (TASKS[index] for index in turns.argsort()):
        loss = multitask_plain.loss(
            task, multitask_plain.forward(plain, images, task.name), labels[task.name].nan_to_num(255)
        )
        assert_close(losses[f"train/{task.name}"], loss)
        (task.weight * loss).backward()
    assert_close(gradients(ours), gradients(plain), rtol=1e-9, atol=1e-9)
    assert_close(ours.state_dict(), plain.state_dict())


def shared_step(rank, processes):
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    tasks = (*TASKS, *parse_tasks(["sal"]))
    network, (images, labels) = stirred(MultiTask(MICRO, replace(PLAIN, tasks=tasks))).eval(), random_batch(4, tasks)
    labels["rooms"][2:] = labels["normals"][:] = torch.nan
    whole = copy.deepcopy(network)
    counts = torch.stack([torch.stack([(~x[:, 0].isnan()).sum(), (x[:, 0] == 1).sum()]) for x in labels.values()])
    (wanted := whole(images, labels, counts.double(), None))["loss"].backward()
    assert wanted["train/normals"] == 0

    parts = [{name: x[at : at + 1] for name, x in labels.items()} for at in (2 * rank, 2 * rank + 1)]
    counts = mean_counts(tasks, parts)
    for at, part in enumerate(parts, 2 * rank):
        losses = network(images[at : at + 1], part, counts, None)
        assert (losses["train/rooms"] == 0) == (rank == 1)
        (losses["loss"] / (2 * processes)).backward()
    for parameter in network.parameters():
        torch.distributed.all_reduce(parameter.grad)
    assert_close(gradients(network), gradients(whole), rtol=1e-9, atol=1e-9)


@pytest.mark.distributed
def test_counts_and_class_shares_span_processes_and_parts_even_where_one_has_no_label():
    in_processes(2, shared_step)


@pytest.mark.parametrize("spec", [PLAIN, PGT, TIT], ids=["multi-decoder", "pgt", "tit"])
def test_any_size_and_any_choice_of_tasks(spec):
    network = stirred(MultiTaskNetwork(MICRO, spec)).eval()
    for size in [(1, 1), (33, 150)]:
        outputs = network(images := torch.randn(2, 3, *size).double())
        assert {name: x.shape for name, x in outputs.items()} == {x.name: (2, x.outputs, *size) for x in TASKS}
        assert_close(network(images[1:], ["depth", "rooms"]), {name: outputs[name][1:] for name in ("depth", "rooms")})
    with pytest.raises(UserError, match="rooms, normals"):
        network(images, "walls")


def test_each_task_and_branch_draws_its_own_drop_path():
    torch.manual_seed(0)
    encoder = MultiTask(MICRO, replace(PGT, drop_path=0.5)).backbone
    assert [block.drop_path.drop_prob for stage in encoder.layers for block in stage.blocks] == [
        0,
        0.125,
        0.25,
        0.375,
        0.5,
    ]
    last = encoder(torch.randn(1, 3, 64, 96).expand(4, -1, -1, -1), ["depth"] * 4)[-1]
    assert len(last.flatten(1).sum(1).unique()) > 8


@pytest.mark.parametrize("keys", ["timm's", "Microsoft's"])
def test_a_timm_swin_gives_its_weights_and_then_the_same_maps(tmp_path, keys):
    """At 224 pixels no stage is padded, which is where the two differ."""
    torch.manual_seed(0)
    theirs = stirred(create_backbone(MICRO)).float().eval()
    tensors = {name: x.contiguous() for name, x in theirs.state_dict().items()} | {"head.fc.weight": torch.ones(9, 64)}
    for stage in (1, 2, 3) if keys == "Microsoft's" else ():
        tensors = {name.replace(f"{stage}.downsample", f"{stage - 1}.downsample"): x for name, x in tensors.items()}
    save_file(tensors, tmp_path / "swin.safetensors")
    weights, images = read_starting_weights(str(tmp_path / "swin.safetensors")), torch.randn(1, 3, 224, 224)
    ours = MultiTaskNetwork(MICRO, replace(PLAIN, image_size=(224, 224))).eval()
    load_start(ours, "swin_micro", weights, PIXELS)
    wanted = [x.permute(0, 2, 3, 1) for x in theirs.forward_intermediates(images, intermediates_only=True)]
    assert_close(ours.backbone(images, ["depth"]), wanted, rtol=1e-4, atol=1e-4)

    load_start(adapted := MultiTaskNetwork(MICRO, TIT), "swin_micro", weights, PIXELS)
    assert torch.equal(
        adapted.backbone.layers[3].downsample.reduction.weight, theirs.layers[3].downsample.reduction.weight
    )
    with pytest.raises(UserError, match="does not fit --backbone swin_narrow"):
        load_start(MultiTaskNetwork(BackboneSpec(name="swin_narrow"), PLAIN), "swin_narrow", weights, PIXELS)


@pytest.mark.parametrize("size", ["tiny", "small", "base", "large"])
def test_each_swin_has_the_tensors_of_timms_imagenet_22k_one(size):
    name = f"swin_{size}_patch4_window7_224"
    assert f"{name}.ms_in22k" in timm.list_pretrained(f"{name}*")
    with torch.device("meta"):
        ours, theirs = MultiTaskNetwork(BackboneSpec(name=name), PLAIN).backbone, timm.create_model(name, num_classes=0)
    shapes = [{key: x.shape for key, x in part.state_dict().items() if key[:4] != "norm"} for part in (ours, theirs)]
    assert shapes[0] == shapes[1]


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "test_efficientnet", "dla46_c", "test_vit"])
def test_any_timm_pyramid_trains_whole_and_takes_larger_images(name):
    network = MultiTask(fit_size(BackboneSpec(name=name), 64), replace(PLAIN, image_size=(64, 64)))
    sum(x.sum() for x in network.predict(torch.randn(2, 3, 64, 64), network.tasks).values()).backward()
    assert all(x.grad is not None for x in network.parameters() if x.requires_grad)
    assert len(network.decoders["depth"].linears) == 4
    assert MultiTaskNetwork.forward(network.eval(), torch.randn(1, 3, 70, 130))["rooms"].shape == (1, 3, 70, 130)


class PatchMeans(nn.Module):
    """A ViT whose features are the mean pixels of its whole patches."""

    num_features = in_chans = 3
    feature_info = ({"reduction": 14},)
    patch_embed = SimpleNamespace(patch_size=(14, 14))

    def forward_intermediates(self, images, **_):
        return [F.avg_pool2d(images, 14)]


@pytest.mark.parametrize("built_for", [64, None], ids=["one size", "any size"])
@pytest.mark.parametrize("size", [(64, 64), (96, 160)])
def test_the_maps_of_a_patch_14_vit_lie_where_their_pixels_do(built_for, size):
    backbone = PatchMeans()
    pyramid = Pyramid(backbone, BackboneSpec(name="vit", image_size=built_for), (64, 64), whole_patches=True)
    rows, columns = torch.meshgrid(*(torch.arange(side) + 0.5 for side in size), indexing="ij")
    (cells,) = pyramid(backbone, torch.stack([rows, columns, rows])[None])
    # The decoders stretch a map over the whole image, so each cell must show the middle of its share.
    for axis, side in enumerate(size):
        count = cells.shape[1 + axis]
        seen = cells[0, :, 0, 0] if axis == 0 else cells[0, 0, :, 1]
        assert_close(seen, (torch.arange(count) + 0.5) * side / count, atol=4.1, rtol=0)


def test_a_real_patch_14_vit_sees_the_last_pixels_of_an_image():
    name = "vit_small_patch14_dinov2"
    backbone = timm.create_model(name, img_size=64, embed_dim=12, depth=4, num_classes=0).eval()
    for whole_patches in (True, False):
        pyramid = Pyramid(backbone, BackboneSpec(name=name, image_size=64), (64, 64), whole_patches)
        images = torch.randn(1, 3, 64, 64, requires_grad=True)
        pyramid(backbone, images)[-1].square().sum().backward()
        assert images.grad[..., 60:, 60:].any() == whole_patches


@pytest.mark.parametrize("spec", [PGT, TIT], ids=["pgt", "tit"])
def test_with_statistics_for_each_task_a_settled_network_predicts_as_it_trained(spec):
    images, errors = random_batch(2)[0], {}
    for apart in (True, False):
        torch.manual_seed(0)
        network = stirred(MultiTaskNetwork(MICRO, replace(spec, task_statistics=apart)))
        with torch.no_grad():
            maps, names = network.backbone(images, network.tasks), network.tasks
            fusion = network.decoders["all"].transform
            trained = [fusion(maps, (16, 24), names, None) for _ in range(100)][-1]
            errors[apart] = (fusion.eval()(maps, (16, 24), names, None) - trained).abs().max()
            assert_close(network.eval()(images, ["depth"])["depth"], network(images)["depth"])
    assert errors[True] < 0.01 < errors[False]


@pytest.mark.parametrize("weighting", ["fixed", "famo"])
def test_dice_and_class_weights_in_micro_batches_are_those_of_the_whole_batch(weighting):
    tasks = (*parse_tasks(["rooms:classes=3,dice=2"]), *TASKS[1:])
    network = stirred(MultiTask(MICRO, replace(PLAIN, tasks=tasks), weighting, {"rooms": [0.5, 1, 4]}))
    whole, (images, labels) = copy.deepcopy(network).eval(), random_batch(3)
    labels["rooms"][0], labels["depth"][1:] = 2, torch.nan
    counts = mean_counts(tasks, [labels], whole.class_weights()).double()
    whole(images, labels, counts, None)["loss"].backward()
    updater = Updater(Accelerator(cpu=True), network, torch.optim.SGD(network.parameters()), RunConfig(), 3)
    network.eval()  # BatchNorm would see each micro-batch apart.
    parts = [(images[[at]], {name: x[[at]] for name, x in labels.items()}, counts / 3, None) for at in range(3)]
    updater.backward_whole([partial(tuple, part) for part in parts])
    assert_close(gradients(network), gradients(whole), rtol=1e-9, atol=1e-9)
