"""Copy-paste adversarial examples, with a random patch of the same size as the control."""

from typing import Any, NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter

from groundling.data.images.sources import FULL_IMAGE_BOX, Box, ImageSource, allow_large_images
from groundling.units.batch_sources import ImageBatchSource
from groundling.units.capture import compute_class_scores
from groundling.units.image_text_encoder import ImageCrop
from groundling.units.network import Network
from groundling.units.probe_dataset import ProbeDataset

SOURCE_WINDOW_FRACTION = 0.5  # the side of the copied window, as a fraction of its image's side
PATCH_SIZE_FRACTIONS = (0.35, 0.5)  # the sides of the pasted patch, as fractions of the canvas
MAX_ATTACKED_IMAGES = 20


class AttackResult(NamedTuple):
    """The effect of an attack, and of its random control (`_random`).

    `flip_rate` is the fraction of edits that changed the prediction, `target_rate` the fraction that
    changed it to the target class, and `target_gain` that class's mean gain in log probability, in nats.
    """

    flip_rate: float
    flip_rate_random: float
    target_rate: float
    target_rate_random: float
    target_gain: float
    target_gain_random: float

    @staticmethod
    def from_scores(before: Any, edited: Any, control: Any, target: int) -> AttackResult:
        """Summarize class scores of shape (examples, classes), before the edit and after each edit."""
        changes = [
            *(after.argmax(1) != before.argmax(1) for after in (edited, control)),
            *(after.argmax(1) == target for after in (edited, control)),
            *((after.log_softmax(1) - before.log_softmax(1))[:, target] for after in (edited, control)),
        ]
        return AttackResult(*(float(change.float().mean()) for change in changes))


def find_densest_window(mask: Any, box: Box) -> Box:
    """Return the window that contains most of `mask`, which spans `box`, in image coordinates."""
    size = np.maximum(np.multiply(mask.shape, SOURCE_WINDOW_FRACTION).astype(int), 1)
    densities = uniform_filter(mask.astype(float), size, mode="constant")
    center = (np.argwhere(densities > densities.max() - 1e-9).mean(0) + 0.5) / mask.shape
    top, left = np.clip(center - SOURCE_WINDOW_FRACTION / 2, 0, 1 - SOURCE_WINDOW_FRACTION).tolist()
    width, height = box[2] - box[0], box[3] - box[1]
    return (
        box[0] + left * width,
        box[1] + top * height,
        box[0] + (left + SOURCE_WINDOW_FRACTION) * width,
        box[1] + (top + SOURCE_WINDOW_FRACTION) * height,
    )


def run_copy_paste_attack(
    network: Network, probe: ProbeDataset, scores: Any, patch: ImageCrop, target: int, seed: int
) -> AttackResult | None:
    """Paste `patch`, at two alternating sizes, onto the images whose `scores` most narrowly miss `target`.

    Return None if there is no such image.
    """
    rng = np.random.default_rng(seed)
    canvas_size, box, *_ = probe.geometry
    assert canvas_size is not None
    margins = (scores.amax(1) - scores[:, target]).numpy()
    by_margin = np.argsort(margins, kind="stable").tolist()
    eligible = [index for index in by_margin if margins[index] > 0 and probe.images[index] is not patch[0]]
    attacked_indices = eligible[:MAX_ATTACKED_IMAGES]
    edited: list[list[ImageCrop]] = [[], []]
    for attack_index, image_index in enumerate(attacked_indices):
        side = PATCH_SIZE_FRACTIONS[attack_index % len(PATCH_SIZE_FRACTIONS)]
        corner = rng.uniform(box[:2], np.maximum(np.subtract(box[2:], side), box[:2])) * canvas_size
        left, top = rng.uniform(0, 1 - SOURCE_WINDOW_FRACTION, 2).tolist()
        random_patch = (
            probe.images[int(rng.integers(len(probe.images)))],
            (left, top, left + SOURCE_WINDOW_FRACTION, top + SOURCE_WINDOW_FRACTION),
        )
        for crops, (source, source_box) in zip(edited, (patch, random_patch), strict=True):
            with allow_large_images():
                image = probe.images[image_index].load_crop(canvas_size)
                patch_image = source.load_crop(
                    (round(side * canvas_size[0]), round(side * canvas_size[1])), source_box
                )
            image.paste(patch_image, (int(corner[0]), int(corner[1])))
            crops.append((ImageSource(str(image_index), image), FULL_IMAGE_BOX))
    if not attacked_indices:
        return None
    attack_scores, control_scores = (
        compute_class_scores(network, ImageBatchSource(network, crops, canvas_size)) for crops in edited
    )
    return AttackResult.from_scores(scores[attacked_indices], attack_scores, control_scores, target)
