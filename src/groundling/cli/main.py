"""The command definitions. Each command imports its job only when it runs, so `--help` is fast.

A parameter's name is its option's name, and the docstrings are the help text. A parameter whose type is an
options dataclass contributes that class's fields instead.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from cyclopts import App, CycloptsError, Parameter

from groundling import __version__
from groundling.cli import utility_commands
from groundling.cli.options import (
    ActOptions,
    ColumnTypeOptions,
    CommonOptions,
    DataPath,
    FollowOptions,
    InputOptions,
    RescoreOptions,
    SegmentOptions,
    SynthesizeOptions,
)
from groundling.cli.standard_output import flush_or_discard
from groundling.cli.unit_options import DescribeOptions, ExplainOptions, NetworkOptions, UnitsOptions
from groundling.errors import InputError, require_torch
from groundling.runtime.hardware import using
from groundling.runtime.progress import show_progress

app = App(
    name="groundling",
    help="Connect words to what machines do, from very few sentences.",
    version=__version__,
    default_parameter=Parameter(negative=(), show_default=False),
    help_format="plaintext",
)


@app.command
def follow(
    *data: DataPath,
    follow_options: FollowOptions = FollowOptions(),
    options: CommonOptions = CommonOptions(),
    input_options: InputOptions = InputOptions(),
) -> None:
    """Learn commands from rows of before, text and after, and fill in each missing after.

    Parameters
    ----------
    data
        JSON Lines, JSON, CSV, TSV, Parquet or .xlsx files, or - for standard input.
        Rows without text are unlabeled transitions. A log with one state per row works too.
        --method is auto, rules or neural.
    """
    from groundling.cli.follow import run_follow

    run_follow(data, follow_options, options, input_options)


@app.command
def match(
    *data: DataPath,
    encoder: str | None = None,
    threshold: float | None = None,
    options: CommonOptions = CommonOptions(),
    input_options: InputOptions = InputOptions(),
) -> None:
    """Give each command the label of the sentence that it paraphrases, or none if it matches nothing.

    Parameters
    ----------
    data
        Rows of text, some with a label; or a LeRobot data set, whose tasks are the labels.
    encoder
        The sentence encoder: a Hugging Face id, a directory, or words for bag-of-words features, which need
        no download.
    threshold
        Leave the label blank unless the confidence is above this. The default is 0.5.
    """
    from groundling.cli.match import run_match

    run_match(data, encoder, threshold, options, input_options)


@app.command
def segment(
    *data: DataPath,
    segment_options: SegmentOptions = SegmentOptions(),
    options: CommonOptions = CommonOptions(),
    input_options: InputOptions = InputOptions(),
) -> None:
    """Segment episodes into named skills, from a few annotated ones, and plan for each goal without steps.

    Parameters
    ----------
    data
        LeRobot or Minari directories, or tables with a row for each episode or for each step.
        With a LeRobot data set, -o FOLDER/ writes a labelled copy.
    """
    from groundling.cli.segment import run_segment

    run_segment(data, segment_options, options, input_options)


@app.command
def suggest(
    *data: DataPath,
    count: int | None = None,
    annotations: Path | None = None,
    features: tuple[str, ...] = (),
    model: Path | None = None,
    output: Annotated[Path | None, Parameter(alias="-o")] = None,
    force: bool = False,
    seed: int | None = None,
    input_options: InputOptions = InputOptions(),
) -> None:
    """List the episodes that are most informative to annotate next.

    Parameters
    ----------
    data
        As for segment.
    count
        The number of episodes to list. The default is 5.
    annotations
        The existing annotations, as for segment.
    features
        As for segment.
    model
        Treat this model's annotated episodes as already annotated.
    output
        Write the rows to this file.
    force
        Allow -o to overwrite a file.
    seed
        The random seed. The default is 0.
    """
    from groundling.cli.segment import run_suggest

    options = CommonOptions(model=model, output=output, force=force, seed=None if model else seed)
    run_suggest(
        data, count, SegmentOptions(annotations=annotations, features=features), options, input_options
    )


@app.command
def synthesize(
    *data: DataPath,
    synthesize_options: SynthesizeOptions = SynthesizeOptions(),
    options: CommonOptions = CommonOptions(),
    input_options: InputOptions = InputOptions(),
) -> None:
    """Write a program for each task from a few examples and a sentence, and fill in the missing outputs.

    Parameters
    ----------
    data
        A table of input and output with a few outputs typed in, or rows of task, examples, text and inputs.
    """
    from groundling.cli.synthesize import run_synthesize

    run_synthesize(data, synthesize_options, options, input_options)


@app.command
def libraries(
    *data: DataPath,
    library: tuple[str, ...] = (),
    folds: int | None = None,
    output: Annotated[Path | None, Parameter(alias="-o")] = None,
    force: bool = False,
    seed: int | None = None,
    input_options: InputOptions = InputOptions(),
) -> None:
    """Rank candidate libraries by how well their programs predict held-out descriptions.

    Parameters
    ----------
    data
        Rows of text, an optional task, and a column of programs for each library.
    library
        A column of programs. Repeatable. The default is every other column.
    folds
        The number of cross-validation folds. The default is 5.
    output
        Write the rows to this file.
    force
        Allow -o to overwrite a file.
    seed
        The random seed. The default is 0.
    """
    from groundling.cli.synthesize import run_libraries

    run_libraries(data, library, folds, CommonOptions(output=output, force=force, seed=seed), input_options)


@app.command
def translate(
    *data: DataPath,
    dictionary: Path | None = None,
    phrases: Path | None = None,
    type_options: ColumnTypeOptions = ColumnTypeOptions(),
    options: CommonOptions = CommonOptions(),
    input_options: InputOptions = InputOptions(),
) -> None:
    """Translate between agents' messages and people's text, from logs of each in similar situations.

    Parameters
    ----------
    data
        Rows of situation and message, and of situation and text: tables, .npz files or EGG's dumps.
        --method is belief, paper, released or direct.
    dictionary
        Write the dictionary to this file, as rows.
    phrases
        A file of target phrases, one per line, to use instead of the phrases extracted from the text.
    """
    from groundling.cli.translate import run_translate

    run_translate(data, dictionary, phrases, type_options, options, input_options)


@app.command
def structure(
    *data: DataPath,
    listener: str | None = None,
    meanings: Path | None = None,
    type_options: ColumnTypeOptions = ColumnTypeOptions(),
    output: Annotated[Path | None, Parameter(alias="-o")] = None,
    report: Path | None = None,
    force: bool = False,
    seed: int | None = None,
    workers: int | None = None,
    input_options: InputOptions = InputOptions(),
) -> None:
    """Measure how compositional a log of messages is, and whether it encodes NOT, OR and AND.

    Parameters
    ----------
    data
        Rows of situation, message, and any of candidates, chosen and derivation; or a directory of EGG's
        dumps.
    listener
        As module:name, a function of (message, objects) that says which of the objects are accepted.
    meanings
        Write each message's truth table and formula to this file, as rows.
    output
        Write the metrics to this file.
    report
        Write an HTML report with the metrics and plots.
    force
        Allow -o, --meanings and --report to overwrite a file.
    seed
        The random seed of the shuffled controls. The default is 0.
    workers
        The number of threads. The default is one per core.
    """
    from groundling.cli.translate import run_structure

    run_structure(
        data,
        listener,
        meanings,
        type_options,
        CommonOptions(output=output, report=report, force=force, seed=seed, workers=workers),
        input_options,
    )


@app.command
def rescore(
    *data: DataPath,
    rescore_options: RescoreOptions = RescoreOptions(),
    options: CommonOptions = CommonOptions(),
    input_options: InputOptions = InputOptions(),
) -> None:
    """Combine a classifier's scores with a language model's prior on which labels suit each context.

    Parameters
    ----------
    data
        Rows of scores, with a context or a group, and some with a label. --method is bayes, counts or lampp.
    """
    from groundling.cli.rescore import run_rescore

    run_rescore(data, rescore_options, options, input_options)


@app.command
def explain(
    *probe: DataPath,
    explain_options: ExplainOptions = ExplainOptions(),
    network_options: NetworkOptions = NetworkOptions(),
    options: CommonOptions = CommonOptions(),
    input_options: InputOptions = InputOptions(),
) -> None:
    """Give each unit of a network a formula over concepts, and test it on held-out examples.

    Parameters
    ----------
    probe
        A directory of images; rows of text, or of premise and hypothesis; or a generator's inputs as .npy.
        With --activations, also a table with a 0/1 column for each concept, or rows of document and token.
    """
    from groundling.cli.unit_command import run_explain

    run_explain(probe, explain_options, network_options, options, input_options)


@app.command
def describe(
    *photos: DataPath,
    describe_options: DescribeOptions = DescribeOptions(),
    network_options: NetworkOptions = NetworkOptions(),
    options: CommonOptions = CommonOptions(),
    input_options: InputOptions = InputOptions(),
) -> None:
    """Give each unit of a vision network a short description, and test it on held-out images.

    Parameters
    ----------
    photos
        A directory of images, or a generator's inputs as .npy.
    """
    from groundling.cli.unit_command import run_describe

    run_describe(photos, describe_options, network_options, options, input_options)


@app.command
def act(
    env: str,
    /,
    *,
    act_options: ActOptions = ActOptions(),
    options: CommonOptions = CommonOptions(),
    input_options: InputOptions = InputOptions(),
) -> None:
    """Train a policy to follow an environment's missions, and write its success on each.

    Parameters
    ----------
    env
        A Gymnasium id whose observation has a mission; module:Id, to import the module first; or
        module:name of a function that makes one. --method is ppo, a2c, clone, dagger or talar.
    """
    from groundling.cli.act import run_act

    run_act(env, act_options, options, input_options)


@app.command
def units(*models: DataPath, units_options: UnitsOptions = UnitsOptions()) -> None:
    """List the units of a saved explain or describe model, search them by meaning, and ablate or steer them.

    Parameters
    ----------
    models
        One model, or an explain and a describe model of one network.
    """
    from groundling.cli.units import run_units

    run_units(models, units_options)


app.command(utility_commands.inspect)
app.command(utility_commands.demo)
app.command(utility_commands.play)
app.command(utility_commands.bench)


@contextmanager
def _name_missing_torch() -> Iterator[None]:
    """Commands and benchmarks import PyTorch in many places. Report its absence as an `InputError`."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name == "torch":
            require_torch()
        raise


def main() -> None:
    try:
        command, arguments, _ = app.parse_args(sys.argv[1:], exit_on_error=False, print_error=False)
        options = arguments.arguments.get("options", CommonOptions())
        with (
            _name_missing_torch(),
            show_progress(sys.stderr),
            using(cluster=options.cluster, device=options.device),
        ):
            command(*arguments.args, **arguments.kwargs)
        sys.stdout.flush()
    except BrokenPipeError:  # the consumer, such as `head`, closed the pipe early
        flush_or_discard()
    except (InputError, CycloptsError, OSError) as error:
        print("groundling:", *str(error).splitlines(), file=sys.stderr)
        flush_or_discard()
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
