"""A run's record of its training images is found from any of its weights, whatever its folder is called."""

import pytest

from ssl_models.core.seen_records import write_record
from ssl_models.training.saving.training_images import RECORD_FILE, checksums_learned_by


@pytest.mark.parametrize("run", ["run", "checkpoints/run", "runs/best", "backbone", "checkpoints"])
@pytest.mark.parametrize("part", ["", "backbone", "best", "best/backbone", "checkpoints/step-2"])
def test_the_record_is_found(tmp_path, run, part):
    weights = tmp_path / run / part / "model.safetensors"
    weights.parent.mkdir(parents=True)
    weights.touch()
    (tmp_path / run / "config.yaml").touch()
    write_record(tmp_path / run / RECORD_FILE, "checksums", {"0123"})
    assert checksums_learned_by(str(weights.parent)) == {"0123"}
