"""Loading pretrained models from the Hugging Face hub or a directory, and caching their outputs."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from groundling import __version__
from groundling.data.blob_cache import BlobCache
from groundling.data.caches import redirect_library_caches
from groundling.data.disk_errors import DiskFullError, name_disk_errors
from groundling.errors import InputError, import_optional
from groundling.nn.model_names import check_directory_exists, is_local_name
from groundling.runtime.progress import Deadline, track_progress

_WEIGHT_SUFFIXES = (".bin", ".gguf", ".pt", ".pth", ".safetensors")
_MODEL_FILE_SUFFIXES = (
    *_WEIGHT_SUFFIXES,
    ".codes",
    ".jinja",
    ".json",
    ".model",
    ".py",
    ".spm",
    ".tiktoken",
    ".txt",
)


def _is_cached_and_unreachable(hub: Any, name: str) -> bool:
    """Return whether the model `name` has a cached snapshot and one request to the hub fails."""
    if hub.is_offline_mode() or is_local_name(name):
        return False
    if not Path(hub.constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots").is_dir():
        return False
    url = hub.hf_hub_url(name, "config.json")
    try:
        response = hub.get_session().head(url, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
    except Exception:  # the type depends on the hub's HTTP library
        return True
    return bool(response.is_server_error)


@contextmanager
def _use_cache_if_unreachable(hub: Any, name: str) -> Iterator[None]:
    """Online, the libraries retry each optional file that a model lacks, for minutes in all."""
    was_offline = hub.constants.HF_HUB_OFFLINE
    hub.constants.HF_HUB_OFFLINE = was_offline or _is_cached_and_unreachable(hub, name)
    try:
        yield
    finally:
        hub.constants.HF_HUB_OFFLINE = was_offline


@contextmanager
def guard_model_loading(name: str, extra: str, setting: str = "network") -> Iterator[Any]:
    """Yield the `transformers` module with its logging silenced, and raise its failures as `InputError`.

    `name` is the value of the job's `setting`. A missing directory is refused without a request to the
    hub.
    """
    check_directory_exists(name, setting)
    redirect_library_caches()
    transformers = import_optional("transformers", extra)
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    library_logger = logging.getLogger("sentence_transformers")
    library_level = library_logger.level
    library_logger.setLevel(logging.ERROR)
    try:
        hub = import_optional("huggingface_hub", extra)
        with name_disk_errors(hub.constants.HF_HUB_CACHE), _use_cache_if_unreachable(hub, str(name)):
            yield transformers
    except InputError, DiskFullError:
        raise
    except (OSError, ValueError, ImportError) as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{name}: this model comes with code of its own; "
                "if you trust it, give it as --network with --trust-remote-code"
            ) from None
        cause = str(error).strip().splitlines()[0].rstrip(".")
        raise InputError(
            f"{name}: the model cannot be loaded ({cause}); give a Hugging Face id or a model's folder"
        ) from None
    finally:
        transformers.logging.set_verbosity(verbosity)
        library_logger.setLevel(library_level)


def resolve_revision(name: str, revision: str | None = None) -> str | None:
    """Return the hub's commit for `revision`, or None for a local directory. Call it inside
    `guard_model_loading`.
    """
    from transformers.utils.hub import cached_file

    if Path(name).is_dir():
        return None
    try:
        path = cached_file(name, "config.json", revision=revision)
    except OSError:  # a sentence encoder need not have a transformer at its root
        path = cached_file(name, "modules.json", revision=revision)
    return Path(path or "").parent.name


def hash_model_directory(directory: str) -> str:
    """A digest of the weights, configuration and tokenizer files in `directory`."""
    digest = sha256()
    for path in sorted(Path(directory).iterdir()):
        if path.suffix in _MODEL_FILE_SUFFIXES and path.is_file() and not path.name.startswith("."):
            with path.open("rb") as file:
                digest.update(os.fsencode(path.name) + file_digest(file, "sha256").digest())
    return digest.hexdigest()


def hash_weights(module: Any) -> str:
    import torch

    digest = sha256()
    for name, tensor in module.state_dict().items():
        if isinstance(tensor, torch.Tensor):
            digest.update(name.encode())
            digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def compute_cached_vectors(
    keys: Sequence[bytes],
    compute: Callable[[list[int]], Iterable[NDArray[Any]]],
    batch_size: int,
    label: str,
    deadline: Deadline = Deadline(),
) -> Iterator[NDArray[np.float32]]:
    """Yield a flat vector for each of `keys`, until `deadline`.

    `compute` takes the indices of the keys that are not cached. Another release may compute a vector
    differently, so its entries are not used.
    """
    prefix = f"{__version__} ".encode()
    with closing(BlobCache()) as cache:
        for start in deadline.iter_until_expired(
            track_progress(range(0, len(keys), batch_size), label), min_count=4
        ):
            hashed_keys = {
                index: sha256(prefix + keys[index]).digest()
                for index in range(start, min(start + batch_size, len(keys)))
            }
            entries = cache.read_entries(hashed_keys.values())
            if missing := [index for index, key in hashed_keys.items() if key not in entries]:
                vectors = (vector.astype(np.float16) for vector in compute(missing))
                new_entries = {
                    hashed_keys[index]: vector.tobytes()
                    for index, vector in zip(missing, vectors, strict=True)
                }
                cache.write_entries(new_entries)
                entries |= new_entries
            yield from (
                np.frombuffer(entries[key], np.float16).astype(np.float32) for key in hashed_keys.values()
            )


def l2_normalize(vectors: NDArray[Any], axis: int = -1) -> NDArray[Any]:
    """Scale `vectors` to unit length along `axis`. A zero vector stays zero."""
    scaled: NDArray[Any] = vectors / np.maximum(np.linalg.norm(vectors, axis=axis, keepdims=True), 1e-12)
    return scaled
