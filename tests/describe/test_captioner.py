import pytest
import torch
from planted import OFFLINE, generate_images, save_tiny_resnet
from torch import nn

from groundling import Describer, InputError
from groundling.describe import captioner
from groundling.nn import checkpoint
from groundling.nn.weights import get_weights
from groundling.runtime.progress import Deadline
from groundling.worlds import shapes

COLOR_NAMES = list(shapes.COLORS)


@pytest.fixture
def small_captioner(monkeypatch):
    for name, value in {"HIDDEN_SIZE": 32, "EMBEDDING_SIZE": 16, "BEAM_WIDTH": 8, "EPOCHS": 30}.items():
        monkeypatch.setattr(captioner, name, value)


def test_milan_learns_descriptions_and_transfers_to_another_network(tmp_path, small_captioner):
    def create_describer(unit_colors):
        network = nn.Sequential(
            shapes.painted_network()[0], nn.Conv2d(4, len(unit_colors), 1, bias=False)
        ).requires_grad_(False)
        network[1].weight.copy_(torch.eye(4)[unit_colors, :, None, None])
        return Describer(network=network, layer="1", method="milan", backbone=backbone, **OFFLINE)

    backbone = save_tiny_resnet(tmp_path / "backbone")
    unit_colors = [0, 1, 2, 3] * 6
    training_rows = [
        {"unit": unit, "text": f"{COLOR_NAMES[color]} shapes"} for unit, color in enumerate(unit_colors[:20])
    ]
    trained = create_describer(unit_colors).fit(generate_images(80), descriptions=training_rows)
    assert [row["text"] for row in trained.rows[20:]] == [f"{color} shapes" for color in COLOR_NAMES]
    assert all(row["correlation_held_out"] > 0.8 for row in trained.rows)
    trained.save(tmp_path / "model")
    rows = create_describer([3, 0]).fit(generate_images(80, seed=1), captioner=tmp_path / "model").rows
    assert [row["text"] for row in rows] == ["yellow shapes", "red shapes"]
    with pytest.raises(InputError, match="row 1: there is no unit '99'"):
        create_describer(unit_colors).fit(generate_images(80), descriptions=[{"unit": 99, "text": "red"}])


def test_full_beam_with_prior_matches_exhaustive_search(small_captioner, monkeypatch):
    monkeypatch.setattr(captioner, "MAX_WORDS", 2)
    torch.manual_seed(0)
    model = captioner.Captioner(["", "a", "b"], 5).eval()
    exemplars = torch.randn(3, 4, 5)
    sentences = [[1], [2], [1, 1], [1, 2], [2, 1], [2, 2]]
    for weight in (0, 0.2, 5):
        for unit_exemplars, caption in zip(
            exemplars, model.generate_captions(exemplars, weight), strict=True
        ):
            targets = [torch.tensor([[*sentence, captioner.END]]) for sentence in sentences]
            scores = [
                weight * model.prior.compute_nll(target)
                - target.numel() * model.decoder.compute_losses(unit_exemplars[None], target)[0]
                for target in targets
            ]
            assert caption == " ".join("_ab"[word] for word in sentences[torch.cat(scores).argmax()])


def test_resumed_training_matches_uninterrupted_training(small_captioner, monkeypatch):
    monkeypatch.setattr(checkpoint, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(captioner, "EPOCHS", 2)
    arguments = (torch.randn(12, 3, 5), range(12), ["a b", "c"] * 6, 0, Deadline())
    calls = []
    uninterrupted = get_weights(captioner.Captioner.from_descriptions(*arguments))
    compute_losses = captioner.AttentionDecoder.compute_losses

    def interrupt_training(*inputs):
        calls.append(1)
        if len(calls) == 15:
            raise KeyboardInterrupt
        return compute_losses(*inputs)

    monkeypatch.setattr(captioner.AttentionDecoder, "compute_losses", interrupt_training)
    with pytest.raises(KeyboardInterrupt):
        captioner.Captioner.from_descriptions(*arguments)
    resumed = get_weights(captioner.Captioner.from_descriptions(*arguments))
    assert len(calls) == 22 + 1
    assert all((resumed[name] == weight).all() for name, weight in uninterrupted.items())
