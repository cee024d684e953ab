"""Search priors and random programs, for the tests of the synthesis kernels."""

import numpy as np

from groundling.synthesize.learning.compression import learn_library
from groundling.synthesize.learning.synthetic_tasks import sample_programs
from groundling.synthesize.programs.library import Library
from groundling.synthesize.programs.terms import (
    flatten_term,
)
from groundling.synthesize.search.search_prior import COMPONENTS, SearchPrior
from groundling.synthesize.tasks import Task

EMPTY_TASK = Task([], "", "", [])


def build_untrained_prior(domain):
    return SearchPrior(domain, COMPONENTS, [], [], Library())


def sample_terms(search_prior, type, count, seed=0):
    return sample_programs(search_prior, type, count, np.random.default_rng(seed))


def build_trained_prior(domain, type):
    """Return a prior trained on random programs, each described by the names of its symbols."""
    solutions = sample_terms(build_untrained_prior(domain), type, 150)
    sentences = [[symbol.name for symbol in flatten_term(term)] for term in solutions]
    return SearchPrior(
        domain, COMPONENTS, sentences, [[term] for term in solutions], learn_library(solutions, sentences, 8)
    )
