"""Four compositions of two jobs, which interact only through rows and models, each with a control."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from random import Random
from statistics import fmean
from typing import Any

import gymnasium

import groundling
from groundling import worlds
from groundling.bench.segment.signal_protocol import build_segmenter_method, run_trial
from groundling.core.metrics import summarize_mean
from groundling.data.schema import Row
from groundling.reporting.report import Report
from groundling.runtime.parallel import parallel_map
from groundling.worlds import arms, errands

ENV_ID = "groundling/Errands-v0"
SEED_COUNT = 4
STEP_COUNT = 100_000
EPISODE_COUNT = 500
PROBE_SIZE = 2000
# Model-written, and never seen by the Agent or the Matcher.
COMMAND_PREFIXES = ("go to the", "walk over to the", "please head for the", "find the", "could you reach the")
SYNONYMS = {
    "red": ("crimson", "scarlet"),
    "green": ("emerald", "lime"),
    "blue": ("navy", "azure"),
    "yellow": ("golden", "lemon"),
    "ball": ("sphere", "orb"),
    "box": ("crate", "square"),
    "cross": ("plus sign", "crucifix"),
    "thing": ("object", "item"),
}


def _paraphrase_mission(mission: str, rng: Random) -> str:
    """Paraphrase `mission`, replacing at least one color or shape word by a synonym."""
    words = mission.removeprefix("go to the ").split()
    required_word = rng.choice([word for word in words if word != "thing"])
    new_words = (
        rng.choice(SYNONYMS[word]) if word == required_word or rng.random() < 0.5 else word for word in words
    )
    return " ".join([rng.choice(COMMAND_PREFIXES), *new_words])


class _ParaphrasedMissionEnv(gymnasium.Wrapper[Any, Any, Any, Any]):
    """The Errands environment, with each mission paraphrased and then passed through `transform_mission`."""

    def __init__(self, transform_mission: Callable[[str], str]) -> None:
        super().__init__(gymnasium.make(ENV_ID))
        self._transform_mission = transform_mission

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        observation, info = self.env.reset(seed=seed)
        self._mission_override = {
            "mission": self._transform_mission(_paraphrase_mission(observation["mission"], Random(seed)))
        }
        return observation | self._mission_override, info

    def step(self, action: Any) -> Any:
        observation, *rest = self.env.step(action)
        return observation | self._mission_override, *rest


def evaluate_matcher_with_agent(agent: groundling.Agent, episodes: int, **settings: Any) -> dict[str, float]:
    """Return the success rate of `agent` on paraphrased missions, with and without a Matcher."""
    train_rows = [{"text": row["mission"], "label": row["mission"]} for row in agent.predict(ENV_ID)]
    matcher = groundling.Matcher(**settings).fit(train_rows)
    transforms = {
        "matched": lambda text: matcher.predict([{"text": text}])[0]["best"],
        "matched_control": str,
    }
    return {
        key: agent.evaluate(partial(_ParaphrasedMissionEnv, transform), episodes=episodes, control=False)[
            "success"
        ]
        for key, transform in transforms.items()
    }


def _compute_success_rate(rows: Sequence[Row]) -> float:
    return fmean([row["success"] for row in rows], [row["episodes"] for row in rows])


def evaluate_unit_ablation(agent: groundling.Agent, episodes: int, **settings: Any) -> dict[str, float]:
    """Return the success rates of `agent` with each color's units ablated, and with as many random units."""
    env = errands.ErrandsEnv()
    concepts = [*errands.COLOURS, *errands.SHAPES]
    observations = [env.reset(seed=seed)[0] for seed in range(PROBE_SIZE)]
    concept_rows = [
        {concept: int(concept in observation["mission"].split()) for concept in concepts}
        for observation in observations
    ]
    explainer = groundling.Explainer(**settings).fit(
        concept_rows, activations=agent.maps(observations).max((2, 3))
    )
    rng = Random(agent.seed)
    values_by_metric: dict[str, list[float]] = {}
    for color in errands.COLOURS:
        units = [row["unit"] for row in explainer.find(color)]
        random_units = rng.sample(range(len(explainer.rows)), len(units))
        values_by_metric.setdefault("silenced_units", []).append(len(units))
        for key, ablated_units in (("silenced", units), ("silenced_control", random_units)):
            rows = agent.without(ablated_units).predict(ENV_ID, episodes=episodes)
            for subset, mentions_color in (("colour", True), ("others", False)):
                subset_rows = [row for row in rows if (color in row["mission"]) == mentions_color]
                values_by_metric.setdefault(f"{key}_{subset}", []).append(_compute_success_rate(subset_rows))
    return {key: fmean(values) for key, values in values_by_metric.items()}


def _evaluate_agent_compositions(quick: bool, seed: int) -> dict[str, float]:
    steps, episodes = (count // (3 if quick else 1) for count in (STEP_COUNT, EPISODE_COUNT))
    agent = groundling.Agent(steps=steps, seed=seed).fit(ENV_ID)
    success_rate = agent.evaluate(ENV_ID, episodes=episodes, control=False)["success"]
    return (
        {"agent_success": success_rate}
        | evaluate_matcher_with_agent(agent, episodes)
        | evaluate_unit_ablation(agent, episodes)
    )


def _evaluate_gated_ablation(quick: bool, seed: int) -> dict[str, float]:
    """Evaluate unit ablation with the non-default settings of the example in docs/joins.md."""
    steps, episodes = (count // (3 if quick else 1) for count in (STEP_COUNT, EPISODE_COUNT))
    agent = groundling.Agent(fusion="gated", steps=steps, seed=seed).fit(ENV_ID)
    return {
        f"gated_{key}": value
        for key, value in evaluate_unit_ablation(agent, episodes, encoder="words").items()
    }


def _build_situation(row: Row) -> Row:
    changes = {f"{name} change": row["after"][name] - value for name, value in row["before"].items()}
    return changes | {"heading": row["before"]["heading"]}


def _evaluate_code_translation(quick: bool, seed: int) -> dict[str, float]:
    """Translate a neural Follower's codes to commands. Codes and texts come from different transitions."""
    experience = [*worlds.experience("rover", 2000, seed)]
    command_rows, test_rows = (
        [*worlds.commands("rover", 200, 2 * seed + split_index)] for split_index in range(2)
    )
    follower = groundling.Follower(method="neural", seed=seed).fit(experience)
    message_rows = [
        {"situation": _build_situation(row), "message": code}
        for row, code in zip(experience, follower.encode(experience), strict=True)
    ]
    queries = [{"message": code} for code in follower.encode(test_rows)]
    texts = [row["text"] for row in command_rows]
    metrics = {}
    for key, train_texts in (("named", texts), ("named_control", Random(seed).sample(texts, len(texts)))):
        text_rows = [
            {"situation": _build_situation(row), "text": text}
            for row, text in zip(command_rows, train_texts, strict=True)
        ]
        predictions = groundling.Translator(seed=seed).fit(message_rows + text_rows).predict(queries)
        metrics[key] = fmean(
            prediction["text"] == test_row["text"]
            for prediction, test_row in zip(predictions, test_rows, strict=True)
        )
    return metrics


def _build_bigram_prior(pairs: Sequence[tuple[str, str]]) -> list[Row]:
    return [
        {
            "context": previous_skill,
            "label": next_skill,
            "probability": 0.1 + pairs.count((previous_skill, next_skill)),
        }
        for previous_skill in arms.SKILLS
        for next_skill in arms.SKILLS
    ]


def _evaluate_order_prior(lm_prior: list[Row], seed: int) -> dict[str, float]:
    """Evaluate a Segmenter with each prior. `ordered_known` is an oracle, counted from other episodes'
    orders.
    """
    rows = [*arms.episodes(20, seed, task=seed, skills=12)]
    orders = (
        [text for *_, text in row["spans"]] for row in arms.episodes(40, 1000 + seed, task=seed, skills=12)
    )
    oracle_prior = _build_bigram_prior([pair for order in orders for pair in pairwise(order)])
    priors = {"ordered": lm_prior, "ordered_control": _build_bigram_prior([]), "ordered_known": oracle_prior}
    return {
        key: run_trial(build_segmenter_method(seed=seed, prior=prior), rows, [0], True)["accuracy"]
        for key, prior in priors.items()
    }


def _run_seed(quick: bool, lm_prior: list[Row], seed: int) -> dict[str, float]:
    metrics = _evaluate_agent_compositions(quick, seed) | _evaluate_gated_ablation(quick, seed)
    return metrics | _evaluate_code_translation(quick, seed) | _evaluate_order_prior(lm_prior, seed)


def run(quick: bool, workers: int | None) -> Report:
    start_time = time.perf_counter()
    lm_prior = groundling.ask_step_order("stitch a wound", arms.SKILLS)
    seeds = {f"seed {seed}": seed for seed in range(1 if quick else SEED_COUNT)}
    runs = parallel_map(partial(_run_seed, quick, lm_prior), seeds, workers, "Seeds")
    metrics = {
        name: value
        for key in runs[0]
        for name, value in summarize_mean(key, [run[key] for run in runs]).items()
    }
    notes = [
        "matched: an Agent's success on reworded missions, behind a Matcher; the control is the Agent alone.",
        "silenced: its success without the units for a colour; the control is as many random units.",
        "gated_silenced: the same with fusion='gated' and encoder='words', which are not the defaults.",
        "named: held-out transitions whose code is translated to their command; "
        "the control's texts are shuffled.",
        "ordered: frames right from one annotated episode, with a language model's prior; "
        "the control's is uniform.",
        "Intervals are 95%, over seeds. No paper has these joins.",
    ]
    return Report("Joined jobs", metrics | {"seconds": time.perf_counter() - start_time}, notes)
