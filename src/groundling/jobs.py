"""The jobs by name, and opening a saved model of any of them."""

from os import PathLike
from pathlib import Path
from typing import Any

import groundling
from groundling.core import model_store
from groundling.errors import InputError

JOB_CLASS_NAMES = {
    "follow": "Follower",
    "match": "Matcher",
    "segment": "Segmenter",
    "synthesize": "Synthesizer",
    "translate": "Translator",
    "rescore": "Rescorer",
    "explain": "Explainer",
    "describe": "Describer",
    "act": "Agent",
}


def load(path: str | PathLike[str]) -> Any:
    """Open a saved model of any job. No code that the model names is run.

    Args:
        path: A directory that `save` or `--save` wrote, in this release or an earlier one.

    Returns:
        The job, with its saved settings and learned state.

    Raises:
        InputError: The directory holds no model, or a damaged one, or one from a newer release.
    """
    model = model_store.load_model(Path(path))
    if model.job not in JOB_CLASS_NAMES:
        raise InputError(f"{path}: this release has no job {model.job!r}; upgrade Groundling")
    try:
        return getattr(groundling, JOB_CLASS_NAMES[model.job]).restore(model)
    except InputError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
        raise InputError(
            f"{path}: part of the model is missing or altered ({error}); copy or train it again"
        ) from error
