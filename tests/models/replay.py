"""Run a committed PyTorch model on input rows. `generate.py` stores the results that the tests expect."""

from pathlib import Path
from unittest.mock import patch

import groundling
from groundling.describe import captioner
from groundling.worlds import shapes

MODELS_DIRECTORY = Path(__file__).parent
BACKBONE_DIRECTORY = MODELS_DIRECTORY / "milan-backbone"
# A captioner of the released sizes takes over 20 MB, and a model does not record its sizes.
SMALL_CAPTIONER_SIZES = {"HIDDEN_SIZE": 24, "EMBEDDING_SIZE": 12}


def predict_rows(job, rows):
    return job.predict(rows)


def replay_segmenter(segmenter, rows):
    """Run the policy on each row that has `observations`, and label or plan every other row."""
    results = []
    for row in rows:
        if "observations" not in row:
            results += segmenter.predict([row])
            continue
        policy = segmenter.policy(row["goal"])
        moves = [
            [policy(observation), policy.instruction, policy.done] for observation in row["observations"]
        ]
        results.append(row | {"moves": moves})
    return results


def replay_talar(agent, rows):
    codes = agent.translate([row["mission"] for row in rows])
    return [
        row | {"code": code, "action": agent.policy()(row)} for row, code in zip(rows, codes, strict=True)
    ]


def create_paint_network(paint_indices):
    """Unit i of layer "1" detects the paint with index `paint_indices[i]`."""
    import torch

    selection = torch.nn.Conv2d(len(shapes.COLORS), len(paint_indices), 1, bias=False).requires_grad_(False)
    selection.weight.copy_(torch.eye(len(shapes.COLORS))[paint_indices, :, None, None])
    return torch.nn.Sequential(shapes.painted_network()[0], selection)


def create_milan_describer(paint_indices):
    return groundling.Describer(
        method="milan",
        network=create_paint_network(paint_indices),
        layer="1",
        backbone=BACKBONE_DIRECTORY,
        pretrained="colours",
        encoder="words",
    )


def replay_milan(describer, rows):
    """Caption the units of a new network, one for each row's `paint_index`, with the saved captioner."""
    images = [scene.picture for scene in shapes.scenes(40, 1)]
    with patch.multiple(captioner, **SMALL_CAPTIONER_SIZES):
        fitted = create_milan_describer([row["paint_index"] for row in rows]).fit(images, captioner=describer)
    return [row | {"text": unit["text"]} for row, unit in zip(rows, fitted.rows, strict=True)]


REPLAY_FUNCTIONS = {
    "act-talar": replay_talar,
    "describe-milan": replay_milan,
    "follow-neural-fields": predict_rows,
    "follow-neural-grids": predict_rows,
    "follow-neural-sequences": predict_rows,
    "segment-actor": replay_segmenter,
    "segment-sl3": replay_segmenter,
}
