"""The compiled evaluators, compared with the reference interpreter."""

from random import Random

import numpy as np
import pytest
from synthesis_helpers import EMPTY_TASK, build_trained_prior, sample_terms

from groundling.runtime.progress import Deadline
from groundling.synthesize.domains import logo, re2, scenes
from groundling.synthesize.domains.scenes.functions import ATTRIBUTES
from groundling.synthesize.programs.interpreter import FAILED, open_interpreter
from groundling.synthesize.search.program_search import ProgramSearch


def build_search(search_prior, type, examples, interpreter):
    return ProgramSearch(
        search_prior.grammar,
        search_prior.build_task_prior(EMPTY_TASK, search_prior.grammar),
        type,
        examples,
        interpreter,
        Deadline(),
    )


def generate_scene(rng):
    count = rng.randint(0, 7)
    objects = [
        {name: rng.choice(type.__value__.__args__) for name, type in ATTRIBUTES.items()} for _ in range(count)
    ]
    relations = {name: [rng.sample(range(count), count // 2) for _ in objects] for name in ("left", "behind")}
    return {"objects": objects, "relationships": relations}


WORDS = ["banana", "strength", "aorta", "ii", "abcabc"]


SCENES = [generate_scene(Random(seed)) for seed in range(5)]


@pytest.mark.parametrize(
    ("domain", "type", "inputs", "min_acceptance_rate"),
    [
        (re2.DOMAIN, "Word", WORDS, 0.8),
        *((scenes.DOMAIN, type, SCENES, 0.99) for type in ("Things", "int", "bool", "Color")),
    ],
)
def test_compiled_evaluator_agrees_with_interpreter(domain, type, inputs, min_acceptance_rate):
    search_prior = build_trained_prior(domain, type)
    inputs = [*map(domain.read_input, inputs)]
    accepted = []
    terms = sample_terms(search_prior, type, 250, seed=1)
    codes = [*map(search_prior.grammar.encode_term, terms)]
    with open_interpreter(domain) as interpreter:
        outputs = [
            [
                interpreter.run_program(search_prior.library.expand_term(term), input_value)
                for input_value in inputs
            ]
            for term in terms
        ]
        for index, expected in enumerate(outputs):
            try:
                [domain.read_output(output) for output in expected]
            except ValueError:
                continue
            if FAILED not in expected and None not in expected:
                search = build_search(search_prior, type, [*zip(inputs, expected, strict=True)], interpreter)
                assert all(
                    outputs[accepted_index] == expected
                    for accepted_index in search.find_accepted_indices(codes)
                )
                accepted.append([*search.find_accepted_indices([codes[index]])] == [0])
    assert len(accepted) > 50
    assert np.mean(accepted) >= min_acceptance_rate


def test_compiled_evaluator_approximates_cairo():
    search_prior = build_trained_prior(logo.DOMAIN, "Drawing")
    accepted = []
    with open_interpreter(logo.DOMAIN) as interpreter:
        for term in sample_terms(search_prior, "Drawing", 900, seed=1):
            image = interpreter.run_program(search_prior.library.expand_term(term), None)
            if image is not FAILED and np.sum(image) > 1000:
                search = build_search(search_prior, "Drawing", [(None, image)], interpreter)
                accepted.append(
                    [*search.find_accepted_indices([search_prior.grammar.encode_term(term)])] == [0]
                )
    assert len(accepted) > 20
    assert np.mean(accepted) > 0.8
