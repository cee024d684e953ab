"""A user's network with its preprocessing. Running it leaves the module's state unchanged."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from groundling.data.schema import truncate_repr
from groundling.errors import InputError, find_similar_names
from groundling.nn.pretrained import guard_model_loading, hash_weights, resolve_revision
from groundling.runtime.hardware import get_hardware, use_device
from groundling.runtime.user_imports import REFERENCE_PATTERN, import_user_object

TIMM_MODEL_TYPE = "timm_wrapper"


def find_first_tensor(output: Any) -> Tensor | None:
    """Return the first tensor in a module's possibly nested `output`, preferring its `logits`."""
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping):
        output = [output.get("logits"), *output.values()]
    tensors = map(find_first_tensor, output) if isinstance(output, tuple | list) else ()
    return next((tensor for tensor in tensors if tensor is not None), None)


@dataclass
class Network:
    module: nn.Module
    # From a Pillow image to a tensor, or from a list of texts (two, for pairs) to a batch.
    preprocess: Callable[..., Any] | None = None
    hub_id: str | None = None
    revision: str | None = None

    @cached_property
    def digest(self) -> str:
        return hash_weights(self.module)

    def has_weights(self, digest: str) -> bool:
        """Whether a saved model's `digest` is of this network. Format 1 omitted a timm model's classifier."""
        if digest == self.digest or self.timm_model is None:
            return digest == self.digest
        headless: Any = deepcopy(self.module)
        headless.timm_model.reset_classifier(0)
        return digest == hash_weights(headless)

    @property
    def class_names(self) -> list[str]:
        """The class names from the module's configuration, or an empty list."""
        names = getattr(getattr(self.module, "config", None), "id2label", None) or {}
        return [] if names.get(0) == "LABEL_0" else [str(names[index]) for index in sorted(names)]

    @property
    def timm_model(self) -> nn.Module | None:
        """The timm model that a Hugging Face wrapper holds."""
        return self.module._modules.get("timm_model")

    @cached_property
    def layers(self) -> dict[str, nn.Module]:
        return {name: layer for name, layer in self.module.named_modules(remove_duplicate=False) if name}

    def get_layer(self, name: str) -> nn.Module:
        if name not in self.layers:
            raise InputError(
                f"the network has no layer {name!r}; "
                f"the nearest are {', '.join(find_similar_names(name, self.layers))}, "
                "and groundling inspect --network lists them all"
            )
        return self.layers[name]

    @contextmanager
    def inference_mode(self) -> Iterator[None]:
        """Use evaluation mode without gradients, then restore the modes and the random state."""
        modes = {module: module.training for module in self.module.modules()}
        try:
            with torch.no_grad(), torch.random.fork_rng([]), use_device(self.module.eval()):
                yield
        finally:
            for module, mode in modes.items():
                module.training = mode

    def __call__(self, batch: Any) -> Tensor | None:
        """Run a forward pass with a fixed seed, so noise repeats. Call it inside `inference_mode`."""
        torch.default_generator.manual_seed(0)
        if get_hardware().device != "cpu":
            torch.cuda.manual_seed(0)
        reference_weight = next(
            (weight for weight in self.module.parameters() if weight.is_floating_point()), None
        )

        def convert_input(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if reference_weight is not None:
                value = value.to(
                    reference_weight.device, reference_weight.dtype if value.is_floating_point() else None
                )
            # Convolutions are faster with channels last, but user code may call `view` on its input.
            use_channels_last = value.ndim == 4 and type(self.module).__module__.startswith("transformers.")
            return value.clone(
                memory_format=torch.channels_last if use_channels_last else torch.contiguous_format
            )

        if isinstance(batch, Mapping):
            return find_first_tensor(
                self.module(**{name: convert_input(value) for name, value in batch.items()})
            )
        return find_first_tensor(
            self.module(*map(convert_input, batch if isinstance(batch, tuple) else [batch]))
        )


def load_pretrained_network(
    name: str, revision: str | None = None, trust_remote_code: bool = False
) -> Network:
    """Load `name`, a Hugging Face id or a directory that `save_pretrained` wrote."""
    with guard_model_loading(name, "vision") as transformers:
        revision = resolve_revision(name, revision)
        options = {"revision": revision, "trust_remote_code": trust_remote_code}
        config = transformers.AutoConfig.from_pretrained(name, **options)
        model_class: Any = getattr(transformers, (config.architectures or [""])[0], None)
        if config.model_type == TIMM_MODEL_TYPE and config.num_labels:  # timm's files name no architecture
            model_class = transformers.AutoModelForImageClassification
        elif not hasattr(model_class, "base_model_prefix"):
            auto_classes = (
                auto_class
                for auto_class in getattr(config, "auto_map", ())
                if auto_class.startswith("AutoModel")
            )
            model_class = getattr(transformers, max(auto_classes, key=len, default="AutoModel"))
        module, info = model_class.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True, **options
        )
        if missing := sorted(key for key in info["missing_keys"] if "pooler" not in key):
            raise InputError(f"{name}: its files lack the weight {missing[0]}; give a complete model")
        if hasattr(module, "get_image_features") and hasattr(module, "vision_model"):
            module = module.vision_model
        takes_images = module.main_input_name == "pixel_values"
        preprocess_class = transformers.AutoImageProcessor if takes_images else transformers.AutoTokenizer
        preprocess = preprocess_class.from_pretrained(name, **options)
    if hasattr(preprocess, "pad_token") and preprocess.pad_token is None:
        preprocess.pad_token = preprocess.eos_token
        module.config.pad_token_id = preprocess.eos_token_id
    return Network(module, preprocess, name if revision else None, revision)


def open_network(source: Any, trust_remote_code: bool = False) -> Network:
    """Build a `Network` from `source`.

    It is a module, a (module, preprocessing) pair, a `module:name` reference to either, or a Hugging Face
    id or directory.
    """
    description = "the network"
    if isinstance(source, str | PathLike):
        description = str(source)
        if not REFERENCE_PATTERN.fullmatch(description) or Path(description).is_dir():
            return load_pretrained_network(description, None, trust_remote_code)
        source = import_user_object(description)
        source = source() if callable(source) and not isinstance(source, nn.Module | Network) else source
    match source:
        case Network():
            return source
        case nn.Module():
            return Network(source)
        case (nn.Module() as module, preprocess) if preprocess is None or callable(preprocess):
            return Network(module, preprocess)
    raise InputError(
        f"{description} is {truncate_repr(source, 40)}; "
        "give a torch.nn.Module, or a pair of one and its preprocessing"
    )
