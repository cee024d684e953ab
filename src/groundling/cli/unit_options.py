"""The option groups of `explain`, `describe` and `units`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter


@Parameter(name="*", group="The network")
@dataclass(kw_only=True, frozen=True)
class NetworkOptions:
    """Attributes
    ----------
    network
        A Hugging Face id, a directory, or module:name giving a torch module, or one and its preprocessing.
    layer
        The layer whose units are analyzed. Repeatable. groundling inspect --network lists the layers.
    activations
        Instead of a network: examples x units, as .npy or a SciPy sparse .npz.
    test_activations
        The activations for --test.
    held_out
        The fraction of the examples that is held out for evaluation.
    phrases
        A file of your own phrases, one on each line.
    only_phrases
        Use only your phrases, without the built-in ones.
    pretrained
        The image-text model: a Hugging Face id, a directory, or colours for a color-only encoder that needs
        no download.
    encoder
        The sentence encoder: a Hugging Face id, a directory, or words for bag-of-words features, which need
        no download.
    trust_remote_code
        Run the code that comes with the network.
    """

    network: str | None = None
    layer: tuple[str, ...] = ()
    activations: Path | None = None
    test_activations: Path | None = None
    held_out: float | None = None
    phrases: Path | None = None
    only_phrases: bool = False
    pretrained: str | None = None
    encoder: str | None = None
    trust_remote_code: bool = False


@Parameter(name="*", group="Explaining")
@dataclass(kw_only=True, frozen=True)
class ExplainOptions:
    """Attributes
    ----------
    concepts
        A COCO instance or panoptic file, a directory of those or of label maps, or a 0/1 table. Repeatable.
    test_concepts
        The concepts for --test. The default is --concepts.
    length
        The maximum number of concepts in a formula. The default is as many as the data supports.
    beam
        The beam width of the search. The default is 5.
    quantile
        A unit fires above this quantile of its activations. The default is chosen for each unit.
    analyse
        Also relate IoU to accuracy, and test the network on adversarial edits built from the formulas.
    """

    concepts: tuple[Path, ...] = ()
    test_concepts: tuple[Path, ...] = ()
    length: int | None = None
    beam: int | None = None
    quantile: float | None = None
    analyse: bool = False


@Parameter(name="*", group="Describing")
@dataclass(kw_only=True, frozen=True)
class DescribeOptions:
    """Attributes
    ----------
    length
        The maximum number of phrases in a description. The default is 5.
    crops
        The number of random crops per image. The default is higher if there are few images.
    descriptions
        For --method milan: rows of unit, text and layer to learn from.
    captioner
        For --method milan: a model that has learned from such rows, on any network.
    backbone
        For --method milan: the ResNet whose features are the captioner's input.
    """

    length: int | None = None
    crops: int | None = None
    descriptions: Path | None = None
    captioner: Path | None = None
    backbone: str | None = None


@Parameter(name="*")
@dataclass(kw_only=True, frozen=True)
class UnitsOptions:
    """Attributes
    ----------
    find
        Select the units that match this phrase. Repeatable.
    similarity
        The minimum similarity of a unit's phrase, from 0 to 1. The default is 0.5.
    top
        Select only this number of best units.
    remove
        Ablate as many of the selected units as --validation allows.
    validation
        Images in one subdirectory per class, or rows of text and label.
    challenge
        The same, for examples that mislead the network. Only units that help with these are removed.
    max_loss
        The maximum loss of accuracy on --validation. The default is 0.02.
    test
        Evaluate the removal on these examples, against the removal of random units.
    force_on
        Activate the selected units in a generator.
    inputs
        The generator's inputs, as .npy.
    region
        The region of --force-on: left,top,right,bottom from 0 to 1. The default is the whole image.
    export
        With --remove, a .safetensors file or a new directory for the weights. With --force-on, a .png file.
    network
        The network, unless the model records its Hugging Face id.
    trust_remote_code
        Run the code that comes with the network.
    encoder
        Another sentence encoder for --find, or words for bag-of-words features.
    output
        Write the units' rows to this file.
    report
        Write an HTML gallery of the units to this file.
    force
        Allow -o, --report and --export to overwrite a file.
    encoding
        The encoding of text files.
    """

    find: tuple[str, ...] = ()
    similarity: float | None = None
    top: int | None = None
    remove: bool = False
    validation: Path | None = None
    challenge: Path | None = None
    max_loss: float | None = None
    test: Path | None = None
    force_on: bool = False
    inputs: Path | None = None
    region: str = "0,0,1,1"
    export: Path | None = None
    network: str | None = None
    trust_remote_code: bool = False
    encoder: str | None = None
    output: Annotated[Path | None, Parameter(alias="-o")] = None
    report: Path | None = None
    force: bool = False
    encoding: str = "utf-8"
