"""Benchmarks. Each module in `BENCHMARKS` defines `run(quick, workers)`.

A headline metric uses the default settings, within a stated budget of steps or minutes. Any other setting
is named in the metric's key or in the report's notes.
"""

from importlib import import_module

from groundling.errors import InputError, create_unknown_name_error
from groundling.reporting.report import Report

BENCHMARKS = {  # module paths by benchmark name
    "blocks": "follow.blocks",
    "strings": "follow.strings",
    "follow-worlds": "follow.synthetic_worlds",
    "follow-speed": "follow.speed",
    "blocks-neural": "follow.blocks_neural",
    "blocks-ladder": "follow.blocks_ablation",
    "strings-neural": "follow.strings_neural",
    "paraphrases": "match.paraphrases",
    "matcher-settings": "match.weight_fitting",
    "hapt": "segment.hapt",
    "arms": "segment.arms",
    "alfred": "segment.alfred",
    "suggest": "segment.active_learning",
    "household": "segment.household",
    "household-methods": "segment.household_methods",
    "segment-speed": "segment.speed",
    "re2": "synthesize.re2",
    "logo": "synthesize.logo",
    "scenes": "synthesize.scenes",
    "libraries": "synthesize.libraries",
    "synthesis-speed": "synthesize.speed",
    "colours": "translate.colors",
    "birds": "translate.birds",
    "driving": "translate.driving",
    "genx": "translate.genx",
    "translate-speed": "translate.speed",
    "rooms": "rescore.rooms",
    "segmentation": "rescore.image_segmentation",
    "steps": "rescore.step_order",
    "household-search": "rescore.household_search",
    "rescore-speed": "rescore.speed",
    "formulas": "explain.formulas",
    "formulas-analyses": "explain.formulas_analyses",
    "formulas-scale": "explain.formulas_scale",
    "descriptions": "describe.descriptions",
    "editing": "describe.editing",
    "milan": "describe.milan",
    "unit-uses": "describe.unit_applications",
    "doom": "act.doom",
    "doom-table": "act.doom_table",
    "babyai": "act.babyai",
    "babyai-race": "act.babyai_comparison",
    "tabletop": "act.tabletop",
    "kitchen": "act.kitchen",
    "talar-baselines": "act.talar_baselines",
    "joined": "cross_job.composition",
    "speed": "cross_job.speed",
    "scaling": "cross_job.scaling",
}
TIME_BUDGETED_BENCHMARKS = ("doom", "babyai")  # their `run` also takes `minutes`


def run_benchmark(
    name: str, quick: bool = False, workers: int | None = None, minutes: float | None = None
) -> Report:
    """Run the benchmark `name`. Metrics prefixed with `published_` are cited; all others are measured."""
    if name not in BENCHMARKS:
        raise create_unknown_name_error("benchmark", name, BENCHMARKS)
    if minutes is not None and name not in TIME_BUDGETED_BENCHMARKS:
        raise InputError(f"{name} has a fixed budget; leave out --minutes")
    budget = {} if minutes is None else {"minutes": minutes}
    report: Report = import_module(f"{__name__}.{BENCHMARKS[name]}").run(quick, workers, **budget)
    return report
