import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from planted import (
    OFFLINE,
    RedAndNotSquare,
    generate_images,
    get_painted_settings,
    list_signed_concepts,
    make_concept_table,
    write_coco,
    write_images,
)
from scipy import sparse

import groundling
from groundling import Explainer, InputError
from groundling.data.images.sources import ImageSource
from groundling.units.probe_dataset import split_held_out
from groundling.worlds import shapes


@pytest.mark.parametrize("mask_format", ["instances", "panoptic", "label maps"])
def test_planted_formula_is_recovered_from_each_mask_format(working_directory, mask_format):
    scenes = write_images(working_directory, 150)
    write_coco(working_directory / "masks.json", scenes, panoptic=mask_format == "panoptic")
    if mask_format == "label maps":
        (working_directory / "maps").mkdir()
        (working_directory / "maps/labels.txt").write_text("\n".join(["background", *shapes.SHAPES]))
        for index, scene in enumerate(scenes):
            Image.fromarray(np.asarray(scene.mask) * np.uint8(scene.shape + 1)).save(
                working_directory / f"maps/{index}.png"
            )
    explainer = Explainer(network=RedAndNotSquare(), layer="unit")
    [row] = explainer.fit("photos", "maps" if mask_format == "label maps" else "masks.json").rows
    assert (row["formula"], row["iou"], row["iou_held_out"]) == ("red AND NOT square", 1, 1)
    assert row["iou_shuffled"] < 0.2
    assert all(scenes[int(name[:-4])].colour == "red" for name in row["examples"])


def test_masks_follow_preprocessing_crop_and_unannotated_images_are_counted(working_directory):
    write_coco(working_directory / "masks.json", write_images(working_directory, 150)[:140])

    def crop_image(image):
        return torch.from_numpy(np.array(image)[5:45, 15:]).permute(2, 0, 1) / 255

    explainer = Explainer(network=(RedAndNotSquare(), crop_image), layer="unit").fit("photos", "masks.json")
    assert explainer.rows[0]["iou_held_out"] == 1
    assert "Left out 10 photos" in explainer.report().notes[0]


@pytest.mark.parametrize("method", Explainer.methods)
def test_table_probe_gives_minimal_formulas(method):
    rows, activations = make_concept_table()
    activations[:, 0] = activations[:, 0].round() if method == "compexp" else activations[:, 0]
    water, sky, noise, dead = Explainer(method=method).fit(rows, activations=activations).rows
    assert (list_signed_concepts(water["formula"]), water["iou_held_out"]) == (["-blue", "river", "water"], 1)
    assert (sky["formula"], sky["iou_held_out"]) == ("sky", 1)
    assert sky["examples"][0] == f"row {activations[:, 1].argmax() + 1}"
    assert (noise["formula"], dead["formula"], dead["note"]) == (None, None, "it never changes")


def test_false_positive_rate_is_low_for_independent_and_document_level_noise():
    rng = np.random.default_rng(0)
    rows = [
        {"document": index // 20, "token": f"w{'abcdef'[index // 20 % 6 * (index % 3 > 0)]}"}
        for index in range(3000)
    ]
    document_noise = np.repeat(rng.random((150, 300)) < 0.2, 20, 0)
    for activations in (document_noise, rng.normal(size=(3000, 300))):
        results = Explainer(**OFFLINE).fit(rows, activations=activations).rows
        assert sum(row["formula"] is not None for row in results) <= 9


def test_held_out_examples_do_not_affect_the_search():
    rows, activations = make_concept_table()
    altered = activations.copy()
    altered[split_held_out(np.arange(len(rows)), 1 / 3, 0)[0]] *= -3
    original, modified = (Explainer().fit(rows, activations=values).rows for values in (activations, altered))
    assert [(row["iou"], row["threshold"]) for row in original] == [
        (row["iou"], row["threshold"]) for row in modified
    ]
    assert modified[1]["formula"] is None


def test_sparse_token_features_are_explained(working_directory):
    rng = np.random.default_rng(0)
    words = np.array(["Ġthe", "Ġdog", "ĠDog", "Ġcat", "Ġquickly", "Ġslowly", "Ġred", "007", "NA", "="])
    tokens = rng.choice(words, 3000)
    after_red = np.r_[False, tokens[:-1] == "Ġred"] & (np.arange(3000) % 30 > 0)
    units = [
        np.isin(tokens, words[1:3]),
        tokens == "ĠDog",
        np.isin(tokens, words[4:6]),
        after_red,
        tokens == "007",
    ]
    activations = np.stack(units, 1) * rng.uniform(1, 5, (3000, 1))
    sparse.save_npz("features.npz", sparse.csr_array(activations))
    groundling.write(
        [{"Document": index // 30, "Token": str(token)} for index, token in enumerate(tokens)], "tokens.csv"
    )
    rows = Explainer(**OFFLINE).fit("tokens.csv", activations="features.npz").rows
    assert [list_signed_concepts(row["formula"]) for row in rows] == [
        ["dog"],
        ["case:capital", "dog"],
        ["tag:RB"],
        ["previous:red"],
        ["007"],
    ]
    assert all("red [" in example for example in rows[3]["examples"])
    texts = [" ".join(line) for line in tokens.reshape(-1, 30)]
    assert rows == Explainer(**OFFLINE).fit(texts, activations=activations).rows


def make_sentence_pairs(count):
    rng = np.random.default_rng(0)
    words = "dog puppy hound nobody man woman runs sleeps eats ball park street".split()
    lines = [" ".join(rng.choice(words, 4, replace=False)) for _ in range(2 * count)]
    return [
        {"premise": premise, "hypothesis": hypothesis}
        for premise, hypothesis in zip(lines[::2], lines[1::2], strict=True)
    ]


def test_sentence_pairs_get_prefixed_word_and_overlap_concepts():
    rows = make_sentence_pairs(600)
    overlaps = [len({*row["premise"].split()} & {*row["hypothesis"].split()}) for row in rows]
    units = [
        ["nobody" in row["hypothesis"] and "dog" not in row["premise"] for row in rows],
        np.greater(overlaps, 1),
    ]
    results = Explainer(**OFFLINE).fit(rows, activations=np.transpose(units)).rows
    assert [row["formula"] for row in results] == ["hyp:nobody AND NOT pre:dog", "overlap>25%"]


def test_neighbors_concept_groups_similar_words_and_survives_saving(tmp_path):
    colors = ["red", "green", "blue", "yellow", "purple", "orange"]
    other_words = (
        "dog cat horse cow run walk jump swim table chair sofa bed one two three four big small".split()
    )
    texts = np.random.default_rng(0).choice(colors + other_words, (900, 2))
    lines = [*map(" ".join, texts)]
    unit = np.isin(texts, colors).any(1)
    explainer = Explainer().fit(lines, activations=unit)
    assert explainer.rows[0]["formula"].removeprefix("NEIGHBORS(")[:-1] in colors
    explainer.save(tmp_path)
    assert groundling.load(tmp_path).evaluate(lines[:12], activations=unit[:12])["iou_held_out"] == 1


def test_unannotated_images_get_color_and_subdirectory_concepts():
    scenes = shapes.scenes(120)
    images = [
        ImageSource(f"{'warm' if scene.colour in ('red', 'yellow') else 'cool'}/{index}", scene.picture)
        for index, scene in enumerate(scenes)
    ]
    rows = Explainer(**get_painted_settings()).fit(images).rows
    assert [list_signed_concepts(row["formula"]) for row in rows[:5]] == [
        ["red"],
        ["green"],
        ["blue"],
        ["yellow"],
        ["blue", "red"],
    ]
    is_cool = [image.label == "cool" for image in images]
    assert Explainer(**OFFLINE).fit(images, activations=is_cool).rows[0]["formula"] == "cool"


def test_concept_table_is_joined_to_images_by_file_name(working_directory):
    scenes = write_images(working_directory, 120)
    rows = [
        {"File": f"{index}.png", "is red": int(scene.colour == "red")} for index, scene in enumerate(scenes)
    ]
    groundling.write(rows[::-1], "concepts.csv")
    assert (
        Explainer(**get_painted_settings(layer="3")).fit("photos", "concepts.csv").rows[0]["formula"]
        == "is red"
    )


@pytest.mark.parametrize(
    "format_table",
    [
        lambda frame: frame.to_csv(),
        lambda frame: "Concepts,,,,,\n\n" + frame.iloc[:, ::-1].to_csv(index=False),
        lambda frame: frame.astype(float).to_csv(index=False, float_format="%.2e"),
        lambda frame: frame.astype(bool).to_csv(index=False, sep=";").upper().replace("SKY", "sky"),
        lambda frame: frame.astype(float).to_csv(index=False, sep="\t", decimal=",") + "\n\n",
        lambda frame: frame.assign(name="a").replace(0, None).to_csv(index=False),
        lambda frame: frame.rename(columns={"grass": "text", "road": "document"}).to_csv(index=False),
    ],
)
def test_csv_format_variants_give_the_same_scores(working_directory, format_table):
    rows, activations = make_concept_table(300)
    (working_directory / "concepts.csv").write_text(format_table(pd.DataFrame(rows)))
    expected, actual = (
        Explainer().fit(probe, activations=activations).rows for probe in (rows, "concepts.csv")
    )
    assert (actual[1], actual[0]["iou_held_out"]) == (expected[1], expected[0]["iou_held_out"])


def insert_nan(values):
    values = values.copy()
    values[4, 2] = np.nan
    return values


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda rows, values: (rows[1:], values), "has 59 rows, and the activations have 60"),
        (lambda rows, values: (rows, values.T), "has 60 rows, and the activations have 4"),
        (lambda rows, values: (rows, insert_nan(values)), "row 5: unit 2 is nan"),
        (lambda rows, values: (rows, sparse.csr_array(insert_nan(values))), "row 5: unit 2 is nan"),
        (
            lambda rows, values: ([*rows[1:], rows[0] | {"sky": 2}], values),
            "row 60: the concept 'sky' is '2'",
        ),
        (
            lambda rows, values: ([*rows[1:], rows[0] | {"sky": None}], values),
            "row 60: the concept 'sky' is blank",
        ),
        (lambda rows, values: ([{"size": 7}] * 60, values), "there are no concepts"),
        (lambda rows, values: (rows[:4], values[:4]), "too few to hold some out"),
        (lambda rows, values: ([{"token": "a"}] * 60, values), "name it document"),
    ],
)
def test_invalid_input_error_names_the_problem(corrupt, message):
    rows, activations = corrupt(*make_concept_table(60))
    with pytest.raises(InputError, match=message):
        Explainer().fit(rows, activations=activations)


def test_an_array_of_objects_is_not_unpickled(working_directory):
    np.save("a.npy", np.array([{}, {}]), allow_pickle=True)
    with pytest.raises(InputError, match=r"a\.npy: it is no array of numbers"):
        Explainer().fit(make_concept_table(60)[0], activations="a.npy")


def test_copy_paste_attack_outperforms_random_control():
    images = [
        ImageSource(f"{('train', 'val')[index % 2]}/{index}", image)
        for index, image in enumerate(generate_images(90))
    ]
    report = Explainer(**get_painted_settings()).fit(images).analyse(images)
    assert report["target_rate"] > report["target_rate_random"] + 0.25
    assert "no accuracy to relate" in report.notes[0]


def test_analyse_correlates_iou_with_accuracy():
    """The network misclassifies blue and yellow, whose units are also masked to lower their IoU."""
    network = shapes.painted_network()
    scenes = shapes.scenes(200)
    network[4].weight.data[2:] = 0
    network[1].register_forward_hook(
        lambda *call: call[2] * (torch.arange(48) % 2 + (torch.arange(6) < 2)[:, None, None] > 0)
    )
    images = [
        ImageSource(f"{[*shapes.COLORS].index(scene.colour)}/{index}", scene.picture)
        for index, scene in enumerate(scenes)
    ]
    assert (
        Explainer(**get_painted_settings(network=network)).fit(images).analyse(images)["accuracy_correlation"]
        > 0.8
    )


class KeywordClassifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.features = torch.nn.Identity()

    def forward(self, words):
        return self.features(words) @ torch.tensor([[0, 2.0], [1, 0], [0.5, 0]]) + torch.tensor([0.1, 0])


def test_insertion_attack_outperforms_random_control():
    def encode_pairs(_, hypotheses):
        return torch.tensor(
            [[word in text for word in ("nobody", "dog", "ball")] for text in hypotheses]
        ).float()

    rows = [row | {"label": int("nobody" in row["hypothesis"])} for row in make_sentence_pairs(300)]
    explainer = Explainer(network=(KeywordClassifier(), encode_pairs), layer="features", **OFFLINE).fit(rows)
    target_rates = {row[1]: row[5:] for row in explainer.analyse(rows).sections[0].rows}
    assert target_rates["hyp:nobody"][0] == "100%"
    assert int(target_rates["hyp:nobody"][1][:-1]) < 20


def test_chart_matches_summary_with_a_dead_unit():
    report = Explainer(**get_painted_settings()).fit(generate_images(90)).report()
    assert report["iou_held_out"] == pytest.approx(5 / 6)
    assert report.sections[0].lines["held out"][-1] == pytest.approx(report["iou_held_out"])


def test_masks_use_the_threshold_of_the_row_and_keep_small_peaks():
    maps = np.zeros((30, 2, 128, 128), np.float32)
    maps[:, 0, :64] = np.linspace(1, 2, 128)  # its 0.99 quantile is reached only at the right edge
    maps[:, 1, 0, 0] = 1
    job = Explainer(quantile=0.4, **OFFLINE).fit(generate_images(30), activations=maps)
    broad, small = (job.masks(row) for row in job.rows)
    assert broad[:, :16].all() and not broad[:, 16:].any()
    assert small[:, 0, 0].all() and small.sum() == len(small)


def test_whole_documents_are_shuffled_and_position_can_still_be_explained():
    rng = np.random.default_rng(0)
    lengths = rng.integers(5, 40, 150)
    topics = rng.integers(4, size=150)
    rows = [
        {"document": index, "token": "abcd"[topics[index]]}
        for index in np.arange(150).repeat(lengths).tolist()
    ]
    is_first = np.diff(np.arange(150).repeat(lengths), prepend=-1) > 0
    noise = (rng.random((150, 1500)) < 0.3).repeat(lengths, 0)
    activations = np.c_[is_first, (topics == 2).repeat(lengths), noise]
    formulas = [row["formula"] for row in Explainer(**OFFLINE).fit(rows, activations=activations).rows]
    assert formulas[:2] == ["position:first", "c"]
    assert sum(map(bool, formulas[2:])) <= 25


@pytest.mark.parametrize(("black", "white"), [(0, 1), (-1, 1), (0, 255), (-2.5, 2.5)])
def test_generator_output_range_is_detected(black, white):
    images = torch.rand(8, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    generator = torch.nn.Sequential(torch.nn.Unflatten(1, (3, 16, 16)))
    latents = (black + (white - black) * images).flatten(1).numpy()
    job = Explainer(network=generator, layer="0", **OFFLINE).fit(latents)
    assert np.allclose(job.editor([]).generate(latents)[0], 255 * images.permute(0, 2, 3, 1), atol=2)


def test_find_returns_similar_concept_only_without_an_exact_match():
    is_concept = np.random.default_rng(0).random((200, 3)) < 0.3
    rows = [dict(zip(("green", "red", "dog"), flags, strict=True)) for flags in is_concept.tolist()]
    explainer = Explainer().fit(rows, activations=is_concept)
    assert [row["formula"] for row in explainer.find("green")] == ["green"]
    assert [row["formula"] for row in explainer.find(["red", "puppy"])] == ["red", "dog"]
