"""The commands that are not jobs: inspect, demo, play and bench."""

import json
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from groundling.cli.options import DataPath, InputOptions, PlayOptions
from groundling.errors import InputError
from groundling.runtime.hardware import using


def inspect(
    path: DataPath | None = None,
    /,
    *,
    network: str | None = None,
    domain: str | None = None,
    trust_remote_code: bool = False,
    input_options: InputOptions = InputOptions(),
) -> None:
    """Summarize a data file, a directory or a model, and report its errors.

    Parameters
    ----------
    path
        The file or directory to inspect.
    network
        List this network's layers instead: a Hugging Face id, a directory, or module:name.
    domain
        Check this synthesis domain instead, on the inputs of PATH if that is given.
    trust_remote_code
        Run the code that comes with that network.
    """
    from groundling.cli.inspect import describe_domain, describe_layers, describe_path

    if bool(path or domain) == bool(network):
        raise InputError("inspect takes one target; give either a path, --network or --domain")
    if domain:
        lines = describe_domain(domain, path, input_options)
    elif path:
        lines = describe_path(path, input_options)
    else:
        lines = describe_layers(str(network), trust_remote_code)
    for line in lines:
        print(line)


def demo(job: str = "follow", /, *, report: Path | None = None, force: bool = False) -> None:
    """Demonstrate a job on generated data, offline.

    Parameters
    ----------
    job
        The job to demonstrate.
    report
        Also write its HTML report to this file.
    force
        Allow --report to overwrite a file.
    """
    from groundling.cli.demos import run_demo

    run_demo(job, report, force)


def play(
    *data: DataPath, play_options: PlayOptions = PlayOptions(), input_options: InputOptions = InputOptions()
) -> None:
    """Teach commands, or annotate episodes, in a web page on this machine.

    Parameters
    ----------
    data
        Rows as for follow, to teach; or as for segment, to annotate.
    """
    from groundling.cli.play.command import run_play

    run_play(data, play_options, input_options)


def bench(
    name: str,
    /,
    *,
    quick: bool = False,
    as_json: Annotated[bool, Parameter(name="--json")] = False,
    workers: int | None = None,
    cluster: str | None = None,
    device: str | None = None,
    minutes: float | None = None,
    report_path: Annotated[Path | None, Parameter(name="--report")] = None,
    force: bool = False,
) -> None:
    """Run a benchmark, and print the measured metrics next to the published ones.

    Parameters
    ----------
    name
        For follow: blocks, strings, follow-worlds, follow-speed, blocks-neural, blocks-ladder,
        strings-neural. For match: paraphrases, matcher-settings. For segment: hapt, arms, alfred,
        suggest, household, household-methods, segment-speed. For synthesize: re2, logo, scenes, libraries,
        synthesis-speed. For translate: colours, birds, driving, genx, translate-speed. For rescore: rooms,
        segmentation, steps, household-search, rescore-speed. For explain: formulas,
        formulas-analyses, formulas-scale.
        For describe: descriptions, editing, milan, unit-uses. For act: doom, doom-table,
        babyai, babyai-race, tabletop, kitchen, talar-baselines. For all: joined, speed, scaling.
    quick
        A smaller run, with one seed.
    as_json
        Print one JSON object.
    workers
        The number of processes. The default is one per core.
    cluster
        Run the seeds and other parallel work on the Dask cluster at this address.
    device
        Run networks on this device, such as cuda.
    minutes
        For doom and babyai: how long to train. The default is 10.
    report_path
        Also write an HTML report to this file, with any plots.
    force
        Allow --report to overwrite a file.
    """
    from groundling.bench import run_benchmark
    from groundling.data.safe_writes import check_output

    if report_path:
        check_output(report_path, force)
    with using(cluster=cluster, device=device):
        report = run_benchmark(name, quick, workers, minutes)
    print(json.dumps({"name": name, "metrics": report.metrics, "notes": report.notes}) if as_json else report)
    if report_path:
        report.save(report_path, force=force)
