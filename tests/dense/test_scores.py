from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage.draw import circle_perimeter, line
from sklearn.metrics import jaccard_score

from ssl_models.data.loading.broken import BrokenFiles
from ssl_models.dense.data.views import View
from ssl_models.dense.prediction.folder import file_names
from ssl_models.dense.scores.edges import edge_counts, most_matches, ods_f, suppress
from ssl_models.dense.scores.maps import voc_colours
from ssl_models.dense.scores.metrics import class_scores, overall, task_scores, task_sums
from ssl_models.dense.scores.monitor import DenseMonitor
from ssl_models.dense.scores.predicted import Predicted
from ssl_models.dense.scores.sums import Sums
from ssl_models.dense.tasks import BENCHMARKS, parse_tasks
from ssl_models.training.scoring.verdicts import paired_errors

TASKS = parse_tasks(["rooms:classes=4", "sal", "edges", "normals", "depth"])
POINTS = st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), max_size=7, unique=True)


def brute_force(predicted, true, distance):
    if not predicted:
        return 0
    first, *rest = predicted
    partners = [point for point in true if np.hypot(*np.subtract(point, first)) <= distance]
    taken = (1 + brute_force(rest, [x for x in true if x != point], distance) for point in partners)
    return max(brute_force(rest, true, distance), *taken, 0)


@given(POINTS, POINTS, st.sampled_from([0.5, 1, 1.5, 2, 2.9]))
def test_matching_equals_brute_force(predicted, true, distance):
    found = most_matches(np.array(predicted).reshape(-1, 2), np.array(true).reshape(-1, 2), distance)
    assert found == brute_force(predicted, true, distance)


def test_matching_is_not_greedy():
    assert most_matches(np.array([[0, 1], [0, 2]]), np.array([[0, 1], [0, 0]]), 1) == 2


def drawing(shift=0):
    """Its diagonal is 200 pixels, so a tolerance of 0.011 is 2.2."""
    edges = np.zeros((120, 160))
    edges[line(10, 20 + shift, 110, 20 + shift)] = edges[line(15, 40 + shift, 105, 60 + shift)] = 1
    edges[circle_perimeter(60, 110 + shift, 25)] = 1
    return edges


@pytest.mark.parametrize("suppressed", [True, False])
def test_odsf_is_100_when_perfect_and_falls_past_the_tolerance(suppressed):
    scores = [
        ods_f(edge_counts(np.uint8(255 * drawing(shift)), drawing(), 0.011, suppressed)) for shift in (0, 1, 3, 10)
    ]
    assert scores[0] == 100
    assert scores[1] > 98 > 60 > scores[2] > scores[3]


def test_odsf_takes_one_threshold_for_all_images_and_skips_unknown_pixels():
    label, clutter = drawing(), np.zeros((120, 160))
    clutter[5:115, 150] = 1
    faint, bright = (np.uint8(level * label + 0.5 * level * clutter) for level in (80, 250))
    counts = [edge_counts(levels, label, 0.011, False) for levels in (faint, bright)]
    assert [ods_f(one) for one in counts] == [100, 100]
    assert 85 < ods_f(sum(counts)) < 95
    assert ods_f(sum(edge_counts(x, np.where(clutter, np.nan, label), 0.011, False) for x in (faint, bright))) == 100


def test_suppression_keeps_a_ridge_and_fades_the_border():
    rows, columns = np.mgrid[:60, :60]
    kept = suppress(np.uint8(255 * np.exp(-((rows - columns) ** 2) / 18)))
    assert set(np.unique((rows - columns)[10:50][kept[10:50] > 0])) == {0}
    assert kept[0, 0] == 0 < kept[3, 3] < kept[6, 6]


def random_case(task, seed):
    generator = torch.Generator().manual_seed(seed)
    label = torch.randint(task.classes or 2, (3, task.label_channels, 6, 7), generator=generator).float()
    unknown = torch.rand(3, 1, 6, 7, generator=generator) < torch.tensor([0.1, 0.8, 1]).view(3, 1, 1, 1)
    return torch.randn(3, task.outputs, 6, 7, generator=generator), label.masked_fill(unknown, torch.nan)


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.kind)
@given(seed=st.integers(0, 1000))
def test_unequal_valid_areas_score_alike_in_any_batches(task, seed):
    output, label = random_case(task, seed)
    apart = sum(task_sums(task, output[at : at + 1], label[at : at + 1]) for at in range(2))
    assert task_scores(task, task_sums(task, output, label)) == pytest.approx(task_scores(task, apart))
    assert task_scores(task, task_sums(task, output[2:], label[2:])) == {}


def test_a_class_that_occurs_nowhere_counts_only_on_the_papers_benchmarks():
    label = torch.tensor([0.0, 1, 2, 2]).view(1, 1, 1, 4)
    output = torch.eye(4)[label.long()[0]].permute(0, 3, 1, 2)
    sums = task_sums(TASKS[0], output, label)
    assert task_scores(TASKS[0], sums) == {"mIoU": 100, "constant_mIoU": pytest.approx(50 / 3)}
    assert [found.entry.value for found in class_scores(TASKS[0], sums)] == [0, 1, 2]
    assert task_scores(replace(TASKS[0], has_paper_scores=True), sums) == {"mIoU": 75}


@pytest.mark.parametrize("task", TASKS[:2], ids=lambda task: task.kind)
@given(seed=st.integers(0, 1000))
def test_masks_have_scikit_learns_miou_beside_that_of_the_commonest_class(task, seed):
    output, label = random_case(task, seed)
    is_known = ~label[:, 0].isnan()
    truth, predicted = label[:, 0][is_known].long(), output.argmax(1)[is_known]
    sums = task_sums(task, output, label)
    scores = task_scores(task, sums)
    assert scores["mIoU"] == pytest.approx(100 * jaccard_score(truth, predicted, average="macro"))
    assert scores["mIoU"] == pytest.approx(np.mean([found.iou for found in class_scores(task, sums)]))
    constant = torch.full_like(truth, truth.mode().values)
    assert scores["constant_mIoU"] == pytest.approx(100 * jaccard_score(truth, constant, average="macro"))


def test_on_a_benchmark_an_image_with_nothing_salient_and_nothing_predicted_scores_100():
    task = BENCHMARKS["pascalcontext"].tasks["sal"]
    output = torch.tensor([9.0, -9]).view(1, 2, 1, 1)
    assert task_scores(task, task_sums(task, output, torch.zeros(1, 1, 1, 1))) == {"maxF": 0, "mIoU": 100}


def monitor_of(task):
    monitor = object.__new__(DenseMonitor)
    monitor._tasks = [task]
    monitor._cases = None
    return monitor


def depth_scores(errors):
    """Of one image for each error, as the monitor pools them."""
    task = TASKS[4]
    sums = Sums([task], torch.device("cpu"), groups=16)
    for index, error in enumerate(errors):
        view = View(torch.zeros(1, 3, 1, 1), {"depth": torch.ones(1, 1, 1, 1)})
        sums.add(Predicted([index], [(1, 1)], view, {"depth": torch.full((1, 1, 1, 1), 1.0 + error)}))
    scores = sums.finish(SimpleNamespace(broken=BrokenFiles(0)), len(errors))
    return scores | {"overall": 1}, sums.records


def test_a_small_gain_on_every_image_is_found_although_the_images_differ_widely():
    errors = np.linspace(1, 9, 16)
    (first, first_records), (last, last_records) = depth_scores(errors), depth_scores(errors - 0.3)
    assert np.mean(last_records["depth_RMSE"]["values"]) == pytest.approx(last["depth_RMSE"])
    assert monitor_of(TASKS[4]).judge(first, last).word == "stalled"
    assert monitor_of(TASKS[4]).judge(first, last | paired_errors(first_records, last_records)).word == "learning"


def test_four_images_are_too_few_for_pairs_and_still_show_a_large_change():
    (first, records), (last, _) = depth_scores([5, 6, 5, 6]), depth_scores([1, 2, 1, 2])
    assert (records, monitor_of(TASKS[4]).judge(first, last).word) == ({}, "learning")


@pytest.mark.parametrize(
    ("first", "last", "word"), [(25, 40, "stalled"), (40, 25, "stalled"), (25, 60, "learning"), (60, 40, "worse")]
)
def test_reaching_a_constant_guess_is_no_learning(first, last, word):
    rest = {"sal_constant_mIoU": 40, "sal_mIoU_error": 1, "overall": 1, "images": 9}
    monitor = monitor_of(TASKS[1])
    assert monitor.judge({"sal_mIoU": first, **rest}, {"sal_mIoU": last, **rest}).word == word
    assert "(constant 40)" in monitor.show({"sal_mIoU": last, **rest})


def test_the_overall_score_inverts_errors():
    assert overall({"a_mIoU": 50, "b_RMSE": 0.5}) == pytest.approx(10)


def test_the_palette_is_pascal_vocs():
    assert voc_colours(np.array([0, 1, 15, 20, 255])).tolist() == [
        [0, 0, 0],
        [128, 0, 0],
        [192, 128, 128],
        [0, 64, 128],
        [224, 224, 192],
    ]


@pytest.mark.parametrize(
    ("names", "wanted"),
    [
        (["/d/a.jpg"], ["a"]),
        (["/d/x/a.1.jpg", "/d/y/a.1.jpg", "/d/y/b.jpg", "/d/y/B.png"], ["x/a.1", "y/a.1", "y/b.jpg", "y/B.png"]),
        (["/d/z.zip:../../a.jpg", "/d/z.zip:/etc/b.jpg"], ["a", "etc/b"]),
        (["t.parquet (train), row 0", "t.parquet (test), row 0"], ["train/0", "test/0"]),
        (["/d/a.jpg", "/d/a.jpg"], ["a.jpg", "a.jpg-1"]),
    ],
)
def test_predictions_get_distinct_names_inside_their_folder(names, wanted):
    assert file_names(names) == wanted
