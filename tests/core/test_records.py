"""Our own files are known by how they begin."""

import json

import pytest

from ssl_models.core.records import PAGE_START, is_report, kinds_in


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    ("document", "is_ours"),
    [
        ({"format_version": 2, "protocol": "knn"}, True),
        ({'a "split" [1]': {"images": 3, "total_bytes": 9}}, True),
        ({"": {"videos": 3, "total_bytes": 9}}, True),
        ([{"video": 'a": {b}.mp4', "score": 0.5, "video_span": [0, 1]}], True),
        ([{"items": ["a"] * 9999}], True),
        ([], True),
        ([1, 2], False),
        ({}, False),
        ({"items": ["a"]}, False),
        ([{"items": 3, "mine": []}], False),
        ({"format_version": "protocol"}, False),
        ({"images": [], "annotations": []}, False),
        ({"x" * 9999: 1}, False),
    ],
)
def test_a_report_is_told_from_a_users_json(tmp_path, document, is_ours, indent):
    (tmp_path / "a.json").write_text(json.dumps(document, indent=indent))
    assert is_report(tmp_path / "a.json") is is_ours


def test_a_page_is_told_from_a_users(tmp_path):
    (tmp_path / "ours.html").write_text(PAGE_START + "<html>")
    (tmp_path / "mine.html").write_text("<!DOCTYPE html>\n<html>")
    assert is_report(tmp_path / "ours.html")
    assert not is_report(tmp_path / "mine.html")


def test_a_record_that_was_cut_short_still_marks_its_folder(tmp_path):
    (tmp_path / "store.json").write_text('{\n  "format_version": 2,\n  "weights": "resn')
    (tmp_path / "index.json").write_bytes(b'{"format_version": 2, "\xff')
    assert kinds_in(tmp_path) == {"a feature store"}
