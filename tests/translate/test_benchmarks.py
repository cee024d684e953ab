from groundling.bench.datasets import genx as genx_data
from groundling.bench.translate import birds, colors, genx


def test_corpora_have_published_sizes(public_data):
    for name in ("xkcd-colors", "cub-birds", "genx"):
        public_data(name)
    color_game = colors.load_game(0)
    bird_game = birds.load_game(0)
    genx_corpus = genx_data.load_corpus()
    assert (len(color_game.lexicon), len(bird_game.lexicon), len(bird_game.test_corpus.texts)) == (
        57,
        50,
        5794,
    )
    assert [(len(split.formulas), *split.object_counts.shape) for split in genx_corpus[1:]] == [
        (3367, 220, 61),
        (798, 43, 61),
    ]


def test_genx_negation_is_linear_in_message_space(public_data, monkeypatch):
    public_data("genx")
    monkeypatch.setattr(genx, "TRAIN_CASE_COUNT", 500)
    monkeypatch.setattr(genx, "OPERATOR_FUNCTIONS", {"not": genx.OPERATOR_FUNCTIONS["not"]})
    corpus = genx_data.load_corpus()
    subset = corpus.train._replace(
        object_counts=corpus.train.object_counts[:20], targets=corpus.train.targets[:20]
    )
    formula_indices = [index for index, scene in enumerate(subset.scene_indices) if scene < 20]
    subset = subset._replace(
        formulas=[subset.formulas[index] for index in formula_indices],
        scene_indices=[subset.scene_indices[index] for index in formula_indices],
    )
    metrics, _ = genx.run_seed(corpus._replace(train=subset, test=subset), 200, 0)
    assert metrics["not_objects"] > 0.9 > metrics["not_literal_objects"]
    assert metrics["not_least_squares_objects"] > 0.7
    assert metrics["not_identity_objects"] < 0.1
