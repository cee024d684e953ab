"""The interactions that EGG (Kharitonov et al., 2019) saves with `torch.save`, read without EGG."""

import io
import re
from pathlib import Path
from pickle import UnpicklingError
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from groundling.data.formats import check_archive
from groundling.data.formats.npz import LENGTH_COLUMN, build_array_source
from groundling.data.read_options import ReadOptions
from groundling.data.rows import RowSource
from groundling.data.schema import ColumnMapper
from groundling.errors import InputError, require_torch

_INTERACTION_CLASS_PATH = "egg.core.interaction.Interaction"


class _Interaction:
    """A substitute for EGG's class, which only holds the unpickled fields."""


def find_interaction_files(directory: Path) -> dict[tuple[str, int], list[Path]]:
    """Return the files below `directory`, one for each GPU, by (split, epoch) in sorted order."""
    paths_by_epoch: dict[tuple[str, int], list[Path]] = {}
    for path in sorted(path for depth in range(4) for path in directory.glob("*/" * depth + "interaction*")):
        parent = path.resolve().parent
        if path.is_file() and (epoch_match := re.fullmatch(r"epoch_(\d+)", parent.name)):
            paths_by_epoch.setdefault((parent.parent.name, int(epoch_match[1])), []).append(path)
    return dict(sorted(paths_by_epoch.items()))


def _load_interaction_arrays(data: bytes, name: str) -> dict[str, NDArray[Any]]:
    require_torch()
    import torch

    try:
        if data.startswith(b"PK"):
            check_archive(data, name)
        with torch.serialization.safe_globals([(_Interaction, _INTERACTION_CLASS_PATH)]):
            interaction = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except UnpicklingError as error:
        class_match = re.search(r"GLOBAL ([\w.]+)", str(error))
        raise InputError(
            f"{name}: this pickle holds {class_match[1] if class_match else 'an object'}, "
            "which is not on the "
            "allow-list; pass an EGG interaction of plain tensors, or save the arrays with numpy.savez"
        ) from None
    except BadZipFile, EOFError, LookupError, RuntimeError, UserWarning:
        raise InputError(f"{name}: this is no whole EGG interaction; copy it again, or use .npz") from None
    if not isinstance(interaction, _Interaction):
        raise InputError(f"{name}: this pickle is not an EGG interaction; save the arrays with numpy.savez")
    return {
        key: (value.float() if value.dtype == torch.bfloat16 else value).detach().numpy()
        for key, value in vars(interaction).items()
        if isinstance(value, torch.Tensor)
    }


def read(data: bytes, name: str, column_mapper: ColumnMapper, options: ReadOptions) -> RowSource:
    fields = _load_interaction_arrays(data, name)
    if "message" not in fields:
        raise InputError(f"{name}: the interaction has no messages; enable them in EGG's LoggingStrategy")
    messages = fields["message"]
    arrays = {"situation": fields["sender_input"]} if "sender_input" in fields else {}
    is_gumbel = messages.dtype.kind == "f" and messages.ndim > 1 and (messages >= 0).all()
    if is_gumbel and np.allclose(messages.sum(-1), 1, atol=1e-2):
        # With Gumbel-Softmax, message_length is an expected value, so a message ends at its first 0.
        messages = messages.argmax(-1)
        if messages.ndim == 2:
            fields[LENGTH_COLUMN] = (np.cumprod(messages != 0, 1).sum(1) + 1).clip(max=messages.shape[1])
    arrays["message"] = messages
    arrays |= {key: fields[key] for key in (LENGTH_COLUMN, "labels") if key in fields}
    return build_array_source(arrays, name, column_mapper)
