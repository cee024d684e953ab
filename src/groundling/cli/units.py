"""`groundling units`."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from PIL import Image

from groundling.cli.options import drop_unset
from groundling.cli.terminal import output_rows
from groundling.cli.unit_command import DISPLAY_COLUMNS
from groundling.cli.unit_options import UnitsOptions
from groundling.core.unit_job import UnitJob
from groundling.data.formats import get_format_module
from groundling.data.safe_writes import check_no_overlap, check_output, replace_file
from groundling.data.schema import Row
from groundling.errors import InputError
from groundling.jobs import load
from groundling.units.probe_dataset import ProbeDataset
from groundling.units.unit_results import get_unit_key

MAX_GENERATED_IMAGES = 8


def _check_arguments(model_paths: Sequence[Path], options: UnitsOptions) -> None:
    is_editing = options.remove or options.force_on
    if not model_paths:
        raise InputError("no model was given; name a directory that explain or describe saved")
    if options.remove and options.force_on:
        raise InputError("--remove and --force-on are mutually exclusive; choose one")
    if is_editing and not options.find:
        raise InputError("--remove and --force-on apply to the units that --find selects; pass it too")
    if options.remove and not options.validation:
        raise InputError("--remove chooses the number of units on --validation; pass it too")
    if not options.remove and (options.validation or options.challenge or options.test):
        raise InputError("--validation, --challenge and --test require --remove; pass it too")
    if options.export and not is_editing:
        raise InputError("--export writes the result of an edit; pass --remove or --force-on")
    if options.force_on and not (
        options.inputs and options.export and options.export.suffix.lower() == ".png"
    ):
        raise InputError("--force-on generates images; pass --inputs Z.npy and --export IMAGES.png")
    if options.top is not None and options.top < 1:
        raise InputError(f"--top must be above zero, got {options.top}")
    network_directory = Path(options.network) if options.network and Path(options.network).is_dir() else None
    used_paths = [
        path
        for path in (
            *model_paths,
            options.validation,
            options.challenge,
            options.test,
            options.inputs,
            network_directory,
        )
        if path
    ]
    if options.output:
        get_format_module(options.output)
    for path in filter(None, (options.output, options.report, options.export)):
        if path is options.export and options.remove:
            from groundling.units.weight_export import check_export_path

            check_no_overlap(path, used_paths)
            check_export_path(path, options.force)
        else:
            check_output(path, options.force, used_paths)
        used_paths.append(path)


def _load_unit_job(path: Path, options: UnitsOptions) -> UnitJob:
    job = load(path)
    if not isinstance(job, UnitJob):
        raise InputError(f"{path}: this is a model for {job.name}; give one for explain or describe")
    job.network = options.network
    job.trust_remote_code = options.trust_remote_code
    job.encoding = options.encoding
    return job


def _remove_units(job: UnitJob, rows: list[Row], options: UnitsOptions) -> list[Row]:
    """Ablate as many units of `rows` as validation allows, and return `rows` with a `removed` column."""
    assert options.validation is not None
    editor = job.editor(rows).choose(
        options.validation, options.challenge, **drop_unset(max_loss=options.max_loss)
    )
    for path in filter(None, (options.validation, options.challenge, options.test)):
        print(f"{path}: {editor.evaluate(path)}", file=sys.stderr)
    if options.export:
        editor.export(options.export, options.validation, force=options.force)
    return [row | {"removed": get_unit_key(row) in editor.units} for row in rows]


def _export_generated_images(job: UnitJob, rows: list[Row], options: UnitsOptions) -> None:
    """Write a PNG of the first generated images, above the same images with the units of `rows` activated."""
    try:
        left, top, right, bottom = map(float, options.region.split(","))
    except ValueError:
        raise InputError(f"--region {options.region}: give four numbers, as in 0,0,0.5,0.5") from None
    vectors = ProbeDataset.from_input(options.inputs).vectors
    image_batches = job.editor(rows).generate(
        None if vectors is None else vectors[:MAX_GENERATED_IMAGES], (left, top, right, bottom)
    )
    assert options.export is not None
    with replace_file(options.export) as file:
        Image.fromarray(np.vstack([np.hstack(list(images)) for images in image_batches])).save(file, "PNG")


def run_units(model_paths: Sequence[Path], options: UnitsOptions) -> None:
    _check_arguments(model_paths, options)
    job, *other_jobs = (_load_unit_job(path, options) for path in model_paths)
    report = job.report(*other_jobs)
    other_rows_by_unit = {get_unit_key(row): row for other_job in other_jobs for row in other_job.rows}
    rows = (
        job.find(options.find, **drop_unset(similarity=options.similarity, encoder=options.encoder))
        if options.find
        else job.rows
    )
    # The first model's columns come first, and its values take precedence.
    rows = [row | other_rows_by_unit.get(get_unit_key(row), {}) | row for row in rows[: options.top]]
    print(f"{len(rows):,} of {report['units']:,} units", file=sys.stderr)
    if not rows and (options.remove or options.force_on):
        raise InputError(
            f"no unit matches {', '.join(options.find)}; try other words, or a lower --similarity"
        )
    if options.remove:
        rows = _remove_units(job, rows, options)
    elif options.force_on:
        _export_generated_images(job, rows, options)
    with ExitStack() as exit_stack:
        if options.report:
            report.write(exit_stack.enter_context(replace_file(options.report)))
        output_rows(rows, DISPLAY_COLUMNS, options.output, exit_stack)
