"""Groundling connects words to what machines do, from very few sentences, on an ordinary CPU."""

from importlib import import_module

# The command line cannot handle Ctrl-C until this module has loaded, so it does not even import `typing`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from groundling.act.agent import Agent
    from groundling.data.episodes.demonstrations import annotate
    from groundling.data.lerobot.dataset_writer import write_lerobot
    from groundling.data.output import write
    from groundling.data.reading import read
    from groundling.describe.describer import Describer
    from groundling.errors import InputError, NotFittedError
    from groundling.explain.explainer import Explainer
    from groundling.follow.follower import Follower
    from groundling.jobs import load
    from groundling.match.matcher import Matcher
    from groundling.reporting.report import Report
    from groundling.rescore.lm.prior import ask_lookalikes, ask_prior, ask_step_order
    from groundling.rescore.rescorer import Rescorer
    from groundling.runtime.hardware import using
    from groundling.segment.segmenter import Segmenter
    from groundling.synthesize.domain_checker import check_domain
    from groundling.synthesize.library_ranking import rank_libraries
    from groundling.synthesize.programs.domain import Domain, if_, join_
    from groundling.synthesize.synthesizer import Synthesizer
    from groundling.translate.structure.analysis import structure
    from groundling.translate.structure.disentanglement import (
        bag_of_symbols_disentanglement,
        positional_disentanglement,
    )
    from groundling.translate.structure.topsim import topographic_similarity
    from groundling.translate.structure.tree_reconstruction import tree_reconstruction_error
    from groundling.translate.translator import Translator

__version__ = "0.1.0"
__all__ = [
    "Agent",
    "Describer",
    "Domain",
    "Explainer",
    "Follower",
    "InputError",
    "Matcher",
    "NotFittedError",
    "Report",
    "Rescorer",
    "Segmenter",
    "Synthesizer",
    "Translator",
    "annotate",
    "ask_lookalikes",
    "ask_prior",
    "ask_step_order",
    "bag_of_symbols_disentanglement",
    "check_domain",
    "if_",
    "join_",
    "load",
    "positional_disentanglement",
    "rank_libraries",
    "read",
    "structure",
    "topographic_similarity",
    "tree_reconstruction_error",
    "using",
    "write",
    "write_lerobot",
]

# Each is imported on first use, so that one job never pays for another's libraries.
_MODULES = {
    "Agent": "act.agent",
    "Describer": "describe.describer",
    "Domain": "synthesize.programs.domain",
    "Explainer": "explain.explainer",
    "Follower": "follow.follower",
    "InputError": "errors",
    "Matcher": "match.matcher",
    "NotFittedError": "errors",
    "Report": "reporting.report",
    "Rescorer": "rescore.rescorer",
    "Segmenter": "segment.segmenter",
    "Synthesizer": "synthesize.synthesizer",
    "Translator": "translate.translator",
    "annotate": "data.episodes.demonstrations",
    "ask_lookalikes": "rescore.lm.prior",
    "ask_prior": "rescore.lm.prior",
    "ask_step_order": "rescore.lm.prior",
    "bag_of_symbols_disentanglement": "translate.structure.disentanglement",
    "check_domain": "synthesize.domain_checker",
    "if_": "synthesize.programs.domain",
    "join_": "synthesize.programs.domain",
    "load": "jobs",
    "positional_disentanglement": "translate.structure.disentanglement",
    "rank_libraries": "synthesize.library_ranking",
    "read": "data.reading",
    "structure": "translate.structure.analysis",
    "topographic_similarity": "translate.structure.topsim",
    "tree_reconstruction_error": "translate.structure.tree_reconstruction",
    "using": "runtime.hardware",
    "write": "data.output",
    "write_lerobot": "data.lerobot.dataset_writer",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'groundling' has no attribute {name!r}")
    if name == "Agent":
        import_module("groundling.errors").require_torch()
    return getattr(import_module(f"groundling.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
