"""The option groups of the commands. A field's name is its option's name, and the docstrings are the help
text.

An option that maps to a job's setting defaults to None, so that the job's class supplies the default.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from groundling.errors import InputError

DataPath = Annotated[Path, Parameter(allow_leading_hyphen=True)]


def drop_unset(**options: Any) -> dict[str, Any]:
    """Return the `options` that are not None, so that the callee's own defaults apply to the rest."""
    return {name: value for name, value in options.items() if value is not None}


def _parse_key_values(option: str, entries: Sequence[str], example: str) -> Iterator[tuple[str, str]]:
    for entry in entries:
        name, separator, value = entry.partition("=")
        if not separator:
            raise InputError(f"--{option} {entry}: there is no '='; write it as in --{option} {example}")
        yield name.strip(), value


@Parameter(name="*", group="Reading")
@dataclass(kw_only=True, frozen=True)
class InputOptions:
    """Attributes
    ----------
    column
        Map one of your columns to one of the job's, in any table that has it, as in text=instruction.
        Repeatable.
    encoding
        The encoding of text files.
    decimal
        The decimal separator, . or , for a column of ambiguous numbers such as 1.373.
    """

    column: tuple[str, ...] = ()
    encoding: str = "utf-8"
    decimal: str | None = None

    @property
    def aliases(self) -> dict[str, list[str]]:
        """The user's column names, by the name of the job's column."""
        aliases: dict[str, list[str]] = {}
        for job_name, user_name in _parse_key_values("column", self.column, "text=instruction"):
            aliases.setdefault(job_name.lower(), []).append(user_name)
        return aliases


@Parameter(name="*", group="Common options")
@dataclass(kw_only=True, frozen=True)
class CommonOptions:
    """Attributes
    ----------
    output
        Write the rows to this file, in the format of its extension. Without it, a pipe gets JSON Lines.
    only_filled
        Write only the rows that were filled in.
    save
        Save the model in this directory.
    model
        Apply this saved model, unchanged.
    learn
        With --model, also learn from DATA.
    test
        Evaluate the job on these rows, or in this environment, which it never trains on.
    folds
        Evaluate the job by cross-validation with this number of folds.
    report
        Write an HTML report of what was learned.
    force
        Allow -o and --report to overwrite a file.
    method
        Which of the job's methods to use.
    top
        The number of ranked alternatives per prediction, including the best; or of examples per unit.
    seed
        The random seed. The default is 0.
    minutes
        The time limit of training. The best model so far is kept.
    workers
        The number of processes. The default is one per core.
    cluster
        Run the parallel work on the Dask cluster at this address, such as tcp://host:8786.
    device
        Run networks on this device: cpu, which is the default, cuda, or cuda:N.
    """

    output: Annotated[Path | None, Parameter(alias="-o")] = None
    only_filled: bool = False
    save: Path | None = None
    model: Path | None = None
    learn: bool = False
    test: Path | None = None
    folds: int | None = None
    report: Path | None = None
    force: bool = False
    method: str | None = None
    top: int | None = None
    seed: int | None = None
    minutes: float | None = None
    workers: int | None = None
    cluster: str | None = None
    device: str | None = None


@Parameter(name="*", group="The neural method")
@dataclass(kw_only=True, frozen=True)
class FollowOptions:
    """Attributes
    ----------
    effort
        A multiplier of the training length. The default is 1.
    width
        The width of the network's layers. The default is 200.
    without
        Disable pre-learning, discrete, matching or voting. Repeatable.
    """

    effort: float | None = None
    width: int | None = None
    without: tuple[str, ...] = ()


@Parameter(name="*", group="Segmenting")
@dataclass(kw_only=True, frozen=True)
class SegmentOptions:
    """Attributes
    ----------
    annotations
        A table of labels: episode, text, and start and end in steps, or start_s and end_s in seconds or m:ss.
    features
        The signals: comma-separated names or patterns. The default is all but indices, times, rewards, done
        flags and annotations.
    skills
        The number of skills to discover, if nothing is annotated.
    name
        Rename a discovered skill, as in "skill 1=reach". Repeatable.
    convention
        How a labelled LeRobot copy records sub-tasks: language, or index for LeRobot before 0.6.
    prior
        A prior on step order: a table of context, which is the previous step, label and probability.
    pretrained
        The T5 model for --method sl3: a Hugging Face id or a directory.
    """

    annotations: Path | None = None
    features: tuple[str, ...] = ()
    skills: int | None = None
    name: tuple[str, ...] = ()
    convention: str | None = None
    prior: Path | None = None
    pretrained: str | None = None

    @property
    def feature_patterns(self) -> tuple[str, ...]:
        return tuple(name.strip() for entry in self.features for name in entry.split(",") if name.strip())

    @property
    def skill_renames(self) -> dict[str, str]:
        return {old: new.strip() for old, new in _parse_key_values("name", self.name, "'skill 1=reach'")}


@Parameter(name="*", group="Synthesizing")
@dataclass(kw_only=True, frozen=True)
class SynthesizeOptions:
    """Attributes
    ----------
    domain
        strings, which is the default; re2, logo or scenes; or module:name for your own.
    input_columns
        A table's input columns, comma-separated. The default is those called input, or else all of yours.
    export
        Write the programs as a Python file that runs without Groundling.
    effort
        A multiplier of the search budget. The default is 1.
    without
        Disable language, exclusivity, dreams, recognition, library or reuse. Repeatable.
    """

    domain: str | None = None
    input_columns: tuple[str, ...] = ()
    export: Path | None = None
    effort: float | None = None
    without: tuple[str, ...] = ()


@Parameter(name="*", group="Rescoring")
@dataclass(kw_only=True, frozen=True)
class RescoreOptions:
    """Attributes
    ----------
    lm
        The language model: a Hugging Face id, a directory, or an OpenAI-compatible server's URL.
    prompt
        A prompt template that contains {context} and {label}, and ends in one of them. Repeatable.
    prior
        Your own table of context, label and probability, used instead of the language model.
    save_prior
        Write the prior table to this file, for editing.
    lookalikes
        A table of which labels are confused with which: context is the observed label.
    context
        A context that a group may be in. Repeatable.
    scores
        Read one score column per label, as in 'p_*'.
    logits
        The scores are logits, or log-probabilities.
    score_type
        Whether the scores are exclusive (one true label), independent (sigmoids) or relative (any scale).
        The default, auto, decides by all training rows.
    """

    lm: str | None = None
    prompt: tuple[str, ...] = ()
    prior: Path | None = None
    save_prior: Path | None = None
    lookalikes: Path | None = None
    context: tuple[str, ...] = ()
    scores: str | None = None
    logits: bool = False
    score_type: str | None = None


@Parameter(name="*", group="Column types")
@dataclass(kw_only=True, frozen=True)
class ColumnTypeOptions:
    """Attributes
    ----------
    message_type
        Read messages as characters, tokens or vector. The default, auto, decides by the whole column.
    situation_type
        Read the situations' numbers as categories or numbers; or one attribute's, as in angle=numbers.
        Repeatable.
    """

    message_type: str | None = None
    situation_type: tuple[str, ...] = ()


@Parameter(name="*", group="Acting")
@dataclass(kw_only=True, frozen=True)
class ActOptions:
    """Attributes
    ----------
    env_arg
        An argument of the environment, as in difficulty=easy. Values are JSON, or else text. Repeatable.
    test_arg
        An argument in which the environment of --test differs. Repeatable.
    teacher
        A function of (env, observation) that returns the correct action, as module:name.
    demos
        A Minari directory, or one row per step: episode, mission, action, and each part of the observation.
    triples
        For talar: rows of before, after and text; or module:name of a teacher that only generates those.
    code
        For talar: pointer or predicates, one of which is chosen by default; or autoencoder, one-hot, frozen
        or trained.
    encoder
        For talar: the sentence encoder, as a Hugging Face id, a directory, or words for bag-of-words
        features.
    network
        compact, which is the default, or paper.
    fusion
        spatial, which is the default; gated, as in the paper; or concat, its baseline.
    steps
        The number of training steps. The default is 500,000, or as many as fit in --minutes.
    environments
        The number of parallel environments. The default suits two cores; twice as many can use four.
    epochs
        The number of passes over each rollout.
    discount
        The discount factor of rewards. The default depends on the length of the episodes.
    learning_rate
        The peak learning rate.
    sample
        After training, sample actions from the policy instead of taking the most probable.
    episodes
        The number of evaluation episodes. The default is 500.
    """

    env_arg: tuple[str, ...] = ()
    test_arg: tuple[str, ...] = ()
    teacher: str | None = None
    demos: Path | None = None
    triples: str | None = None
    code: str | None = None
    encoder: str | None = None
    network: str | None = None
    fusion: str | None = None
    steps: int | None = None
    environments: int | None = None
    epochs: int | None = None
    discount: float | None = None
    learning_rate: float | None = None
    sample: bool | None = None
    episodes: int | None = None

    @property
    def env_arguments(self) -> dict[str, Any]:
        return {
            name: _parse_argument_value(text)
            for name, text in _parse_key_values("env-arg", self.env_arg, "difficulty=easy")
        }

    @property
    def test_arguments(self) -> dict[str, Any]:
        return self.env_arguments | {
            name: _parse_argument_value(text)
            for name, text in _parse_key_values("test-arg", self.test_arg, "split=test")
        }


@Parameter(name="*")
@dataclass(kw_only=True, frozen=True)
class PlayOptions:
    """Attributes
    ----------
    world
        Instead of data: blocks, the default, strings, tiles, records or rover to teach; arms to annotate.
    output
        The .jsonl file in which your work is saved, and from which it resumes. The default is next to the
        data.
    model
        Start from this saved Follower, and use the data only for its states.
    annotations
        The existing annotations, as for segment.
    features
        As for segment.
    videos
        Each episode's video, as in 'clips/{episode}.mp4'. A LeRobot data set's videos are found without it.
    port
        The port on 127.0.0.1. The default is any free port.
    no_browser
        Print the URL without opening a browser.
    seed
        The random seed of the world and of training.
    """

    world: str | None = None
    output: Annotated[Path | None, Parameter(alias="-o")] = None
    model: Path | None = None
    annotations: Path | None = None
    features: tuple[str, ...] = ()
    videos: str | None = None
    port: int = 0
    no_browser: bool = False
    seed: int = 0


def _parse_argument_value(text: str) -> Any:
    """Parse `text` as JSON, accepting True, False and None in any case. Return `text` if it is not JSON."""
    try:
        return json.loads({"true": "true", "false": "false", "none": "null"}.get(text.lower(), text))
    except ValueError, RecursionError:
        return text
