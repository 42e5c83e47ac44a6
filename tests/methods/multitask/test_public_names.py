"""What a user's copy of train_multitask relies on."""

import torch

from ssl_models.core.settings.fields import build
from ssl_models.methods import multitask
from ssl_models.methods.multitask import build as building
from ssl_models.methods.multitask.loss import mean_counts


class WithoutDepth(multitask.MultiTask):
    def task_loss(self, task, output, label, counts):
        loss = super().task_loss(task, output, label, counts)
        return 0 * loss if task.kind == "depth" else loss

    def loss(self, rows):
        outputs = super().loss(rows)
        return outputs | {"loss": -outputs["loss"]}


def test_a_subclass_changes_the_losses_and_the_pixels_are_surveyed_once(tmp_path, monkeypatch):
    surveys = []
    fit_to_data = building.fit_to_data

    def counted_fit(*inputs, **options):
        surveys.append(inputs)
        return fit_to_data(*inputs, **options)

    monkeypatch.setattr(building, "fit_to_data", counted_fit)
    settings = {"backbone": "swin_micro", "tasks": ("depth", "normals"), "output_dir": str(tmp_path)}
    data, config = multitask.open_dense_data(build(multitask.MultiTaskConfig, settings))
    built = multitask.build_multitask(config, data, model_class=WithoutDepth)
    assert len(surveys) == 1
    assert data.value_map == built.metadata.preprocessing.reading

    labels = {"depth": torch.ones(2, 1, 32, 32), "normals": torch.ones(2, 3, 32, 32)}
    outputs = built.model(torch.randn(2, 3, 32, 32), labels, mean_counts(data.train.tasks, [labels]), None)
    assert outputs["train/depth"] == 0
    assert outputs["loss"] < 0 < outputs["train/normals"]
