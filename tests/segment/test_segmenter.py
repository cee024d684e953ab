from itertools import pairwise

import numpy as np
import pytest
from helpers import POSES, compute_step_accuracy, drop_columns, expand_spans, make_episodes, to_plans
from hypothesis import given, settings
from hypothesis import strategies as st

import groundling
from groundling import InputError, Segmenter
from groundling.worlds import arms

ANNOTATED = make_episodes(4)
EXPECTED = make_episodes(16, seed=1)
UNANNOTATED = drop_columns(EXPECTED, "spans")


@pytest.fixture(scope="module")
def segmenter():
    return Segmenter().fit(ANNOTATED + UNANNOTATED)


def transform_steps(rows, transform):
    return [row | {"steps": transform(np.array(row["steps"]))} for row in rows]


def assert_spans_cover_steps(row):
    starts = [span[0] for span in row["spans"]]
    ends = [span[1] for span in row["spans"]]
    assert [*starts, len(row["steps"])] == [0, *ends]
    assert all(start < end for start, end in zip(starts, ends, strict=True))
    assert len(row["span_confidence"]) == len(starts)


def test_two_annotated_episodes_label_every_step_of_twenty():
    """Field report 11."""
    rows = list(arms.episodes(20, skills=10))
    action_rows = [
        {"episode": row["episode"], "actions": row["steps"], "spans": row["spans"]} for row in rows
    ]
    segmenter = Segmenter().fit(action_rows[:2] + drop_columns(action_rows[2:], "spans"))
    predicted = segmenter.predict(action_rows[:2] + drop_columns(action_rows[2:], "spans"))
    assert [row["spans"] for row in predicted[:2]] == [row["spans"] for row in rows[:2]]
    for row in predicted:
        assert_spans_cover_steps(row | {"steps": row["actions"]})
    report = segmenter.evaluate(action_rows[2:])
    assert report["boundary_f1"] > report["baseline_boundary_f1"] + 0.2


def test_fit_learns_from_untimed_plans():
    segmenter = Segmenter().fit(to_plans(make_episodes(6)) + UNANNOTATED)
    assert compute_step_accuracy(segmenter.predict(UNANNOTATED), EXPECTED) > 0.93


def test_predict_aligns_plan_without_changing_its_text(segmenter):
    rows = to_plans(EXPECTED)
    predicted = segmenter.predict(rows)
    assert [[text for *_, text in row["spans"]] for row in predicted] == [row["plan"] for row in rows]
    assert compute_step_accuracy(predicted, EXPECTED) > 0.97


@settings(max_examples=40)
@given(st.integers(1, 60), st.data())
def test_predicted_spans_cover_all_steps_and_preserve_annotations(segmenter, length, data):
    boundaries = sorted(data.draw(st.sets(st.integers(0, length), max_size=6)))
    texts = st.sampled_from([*POSES, "做 something new", None])
    spans = [[a, b, text] for a, b in pairwise(boundaries) if (text := data.draw(texts))]
    plan = data.draw(st.lists(texts.filter(bool), max_size=min(length, 8))) if not spans else None
    [row] = segmenter.predict([{"steps": EXPECTED[0]["steps"][:length], "spans": spans, "plan": plan}])
    assert_spans_cover_steps(row)
    assert [
        span for span, confidence in zip(row["spans"], row["span_confidence"], strict=True) if confidence == 1
    ] == spans
    assert not plan or [text for *_, text in row["spans"]] == plan


def test_gap_between_spans_is_not_learned_as_adjacent_label():
    """Only one episode has "lift" annotated; the others have a gap there."""
    rows = make_episodes(12)[1:]
    with_gaps = [row | {"spans": [span for span in row["spans"] if span[2] != "lift"]} for row in rows[1:]]
    assert compute_step_accuracy(Segmenter().fit(rows[:1] + with_gaps).predict(with_gaps), rows[1:]) > 0.97


def test_heavy_noise_preserves_skills_and_calibration():
    rows = make_episodes(40, noise=1.0)
    segmenter = Segmenter().fit(rows[:4] + drop_columns(rows[4:], "spans"))
    report = segmenter.evaluate(rows[4:])
    assert set(segmenter.library) == set(POSES)
    assert report["accuracy"] > 0.88
    assert report["confidence"] == pytest.approx(report["accuracy"], abs=0.12)


def test_skills_that_differ_only_in_variance_are_distinguished():
    def replace_with_noise(row):
        scales = np.array([0.1 * 3 ** list(POSES).index(text) for text in expand_spans(row["spans"])])
        return row | {
            "steps": np.random.default_rng(len(scales)).normal(size=(len(scales), 3)) * scales[:, None]
        }

    rows = [*map(replace_with_noise, ANNOTATED + EXPECTED)]
    assert Segmenter().fit(rows[:4] + drop_columns(rows[4:], "spans")).evaluate(rows[4:])["accuracy"] > 0.8


def test_skills_are_discovered_without_annotation_and_can_be_renamed(tmp_path):
    segmenter = Segmenter(skills=4).fit(UNANNOTATED)
    predicted = [text for row in segmenter.predict(UNANNOTATED) for text in expand_spans(row["spans"])]
    expected = [text for row in EXPECTED for text in expand_spans(row["spans"])]
    pairs = list(zip(predicted, expected, strict=True))
    names = {skill: max(POSES, key=lambda text: pairs.count((skill, text))) for skill in segmenter.library}
    assert sorted(names) == ["skill 1", "skill 2", "skill 3", "skill 4"]
    segmenter.rename(names).save(tmp_path)
    assert compute_step_accuracy(segmenter.predict(UNANNOTATED), EXPECTED) > 0.9
    assert (
        compute_step_accuracy(groundling.load(tmp_path).teach(UNANNOTATED[:1]).predict(UNANNOTATED), EXPECTED)
        > 0.9
    )
    with pytest.raises(InputError, match="skill 9"):
        segmenter.rename({"skill 9": "wave"})


def test_skill_count_is_selected_automatically():
    assert len(Segmenter().fit(UNANNOTATED).library) == 4


def test_teach_replaces_previous_annotations_of_same_episode():
    mislabeled = [row | {"spans": [[0, len(row["steps"]), "typo"]]} for row in ANNOTATED]
    assert set(Segmenter().fit(mislabeled).teach(ANNOTATED).library) == set(POSES)


def test_confidence_is_low_on_out_of_distribution_signal(segmenter):
    original, shifted = (
        segmenter.predict(rows)
        for rows in (UNANNOTATED, transform_steps(UNANNOTATED, lambda steps: steps + 2))
    )
    assert min(row["confidence"] for row in original) > 0.8 > 0.2 > max(row["confidence"] for row in shifted)


def test_alternatives_start_with_predicted_label():
    [row] = Segmenter(top=3).fit(ANNOTATED).predict(UNANNOTATED[:1])
    assert [[entry["text"] for entry in ranked][:1] for ranked in row["alternatives"]] == [
        s[2:] for s in row["spans"]
    ]
    assert {len(ranked) for ranked in row["alternatives"]} == {3}


def insert_missing_values(steps):
    steps[np.random.default_rng(0).random(steps.shape) < 0.1] = np.nan
    steps[5, 0] = np.inf
    return steps


@pytest.mark.parametrize(
    "transform",
    [
        insert_missing_values,
        lambda steps: np.column_stack([steps, np.ones(len(steps)), np.full(len(steps), np.nan)]),
        lambda steps: np.column_stack([steps, 1.7e9 + np.arange(len(steps)), np.arange(len(steps))]),
        lambda steps: steps * [1e-6, 1e6, 1] + [0, 0, 1000],
        lambda steps: np.tile(steps, 50),
    ],
    ids=["missing", "constant", "clocks", "units", "wide"],
)
def test_uninformative_or_badly_scaled_channels_preserve_accuracy(transform):
    segmenter = Segmenter().fit(transform_steps(ANNOTATED + UNANNOTATED, transform))
    assert compute_step_accuracy(segmenter.predict(transform_steps(UNANNOTATED, transform)), EXPECTED) > 0.95


def test_features_setting_selects_signals():
    def to_records(rows, leak):
        return [
            row
            | {
                "steps": [
                    {"arm": step, "leak": leak(text)}
                    for step, text in zip(row["steps"], expand_spans(row["spans"]), strict=True)
                ]
            }
            for row in rows
        ]

    segmenter = Segmenter(features="arm").fit(to_records(ANNOTATED, list(POSES).index))
    assert segmenter.evaluate(to_records(EXPECTED, lambda text: 0))["accuracy"] > 0.95
    with pytest.raises(InputError, match="no signal matches the feature 'leg'"):
        Segmenter(features="leg").fit(ANNOTATED)


def test_predict_adapts_to_different_frame_rate(segmenter):
    def upsample_steps(steps):
        return np.repeat(steps, 3, axis=0)

    upsampled = [row | {"fps": 30} for row in transform_steps(UNANNOTATED, upsample_steps)]
    expected = [{"spans": [[3 * a, 3 * b, text] for a, b, text in row["spans"]]} for row in EXPECTED]
    assert compute_step_accuracy(segmenter.predict(upsampled), expected) > 0.95


def test_single_step_episodes_are_fitted_and_labeled():
    single = [{"steps": [list(POSES["lift"])], "plan": ["lift"]}, {"steps": [list(POSES["drop"])]}]
    predicted = Segmenter().fit(ANNOTATED + single).predict(single)
    assert predicted[0]["spans"] == [[0, 1, "lift"]]
    assert_spans_cover_steps(predicted[1])


@pytest.mark.parametrize(
    ("invalid_columns", "message"),
    [
        ({"spans": [[0, 10, "a"], [5, 20, "b"]]}, "overlap"),
        ({"spans": [[0, 9999, "a"]]}, "outside its"),
        ({"spans": [[-1, 5, "a"]]}, "outside its"),
        ({"spans": [[0.5, 5, "a"]]}, "whole steps"),
        ({"spans": [[0, 5, ""]]}, "no sentence"),
        ({"steps": [[0, 0, 0]], "plan": ["a", "b"]}, "plan has 2 sentences, and it has only 1"),
        ({"steps": [[0, 0, 0], [1, 1]]}, "at step 1"),
        ({"steps": [[0, 0], [1, 1]]}, "same signals"),
        ({"steps": []}, "no steps"),
        ({"actions": [1, 2]}, "2 actions"),
        ({"fps": 0}, "fps is 0"),
    ],
)
def test_input_error_names_row_and_episode(segmenter, invalid_columns, message):
    rows = [*ANNOTATED, UNANNOTATED[0] | {"episode": "odd"} | invalid_columns]
    for call in (Segmenter().fit, segmenter.predict):
        with pytest.raises(InputError, match=f"row 5, episode odd: .*{message}"):
            call(rows)


def test_suggest_prefers_episodes_with_unannotated_behavior():
    rows = drop_columns(make_episodes(20, seed=2), "spans")
    for row in rows[7], rows[13], rows[17]:
        row["steps"] = [[x, y, z - 3] for x, y, z in row["steps"][:50]] + row["steps"][50:]
    suggestions = Segmenter().suggest(ANNOTATED + rows, 3)
    assert suggestions[0]["episode"] in ("2-7", "2-13", "2-17")
    assert suggestions[0]["gain"] > 2 * suggestions[1]["gain"]
    assert Segmenter().suggest(ANNOTATED) == []


def test_report_has_timelines_and_tables_and_escapes_html(tmp_path):
    rows = [row | {"goal": "<script>alert(1)</script>"} for row in ANNOTATED + UNANNOTATED]
    Segmenter().fit(rows).report(rows).save(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert all(part in page for part in ("Timelines", "Least certain episodes", "grasp", "&lt;script&gt;"))
    assert "<script>" not in page
