"""Report sections for an Agent: success rates, learning curves and gate plots."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from groundling.act.evaluation import EpisodeResult
from groundling.act.networks.base import PolicyNetwork
from groundling.act.training.history import POINT_SIZE, TrainingHistory
from groundling.core.metrics import compute_wilson_interval
from groundling.data.schema import Row, truncate_repr
from groundling.reporting.report import Report
from groundling.reporting.sections import Heatmap, LineChart, ScatterPlot, Section, Table, VideoClip
from groundling.text.tokenization import count_common_prefix

MAX_PLOTTED_MISSIONS = 90
MAX_LISTED_MISSIONS = 200


@dataclass
class EvaluationReport(Report):
    """A report that also has a row for each mission."""

    rows: list[Row] = field(default_factory=list, repr=False)


def _compute_rate(key: str, flags: Sequence[bool]) -> dict[str, float]:
    """Return the fraction of true `flags` under `key`, with its 95% Wilson interval."""
    low, high = compute_wilson_interval(sum(flags), len(flags))
    return {key: sum(flags) / len(flags), f"{key}_low": low, f"{key}_high": high}


def _compute_success(key: str, episodes: Sequence[EpisodeResult], include_end: bool) -> dict[str, float]:
    """Return the rate of success at any step and, with `include_end`, at the last step."""
    rates = _compute_rate(key, [episode.succeeded for episode in episodes])
    if include_end:
        rates |= _compute_rate(f"{key}_at_end", [episode.succeeded_at_end for episode in episodes])
    return rates


def select_clip_episodes(episodes: Sequence[EpisodeResult], count: int) -> list[EpisodeResult]:
    """Return up to `count` episodes: the first successes, and the first failure if there is one."""
    successes = [episode for episode in episodes if episode.succeeded]
    failures = [episode for episode in episodes if not episode.succeeded]
    return [*successes[: count - bool(failures)], *failures][:count]


def build_evaluation_report(
    name: str,
    network: PolicyNetwork,
    training_missions: Collection[str],
    episodes: Sequence[EpisodeResult],
    shuffled_episodes: Sequence[EpisodeResult],
    clips: Mapping[EpisodeResult, Sequence[Any]],
) -> EvaluationReport:
    episodes_by_mission = defaultdict(list)
    for episode in episodes:
        episodes_by_mission[episode.mission].append(episode)
    rates_differ = any(
        episode.succeeded != episode.succeeded_at_end for episode in (*episodes, *shuffled_episodes)
    )
    rows: list[Row] = [
        {
            "mission": mission,
            "episodes": len(mission_episodes),
            **_compute_success("success", mission_episodes, rates_differ),
            "in_training": mission in training_missions,
            "unknown_words": network.find_unknown_words([mission]) or None,
        }
        for mission, mission_episodes in sorted(episodes_by_mission.items())
    ]
    metrics = {
        **_compute_success("success", episodes, rates_differ),
        **(
            _compute_success("success_shuffled", shuffled_episodes, rates_differ) if shuffled_episodes else {}
        ),
        "reward": float(np.mean([episode.reward for episode in episodes])),
        "steps": float(np.mean([episode.steps for episode in episodes])),
        "episodes": len(episodes),
        "missions": len(rows),
        "missions_in_training": sum(row["in_training"] for row in rows),
    }
    unknown_words = network.find_unknown_words(episodes_by_mission)
    matches_control = (
        len(rows) > 1
        and metrics["success_low"] > 0
        and all(
            metrics[f"success{suffix}_low"] <= metrics.get(f"success_shuffled{suffix}_high", -1)
            for suffix in (("", "_at_end") if rates_differ else ("",))
        )
    )
    notes = []
    if unknown_words:
        notes.append(f"it ignored words that it never met: {truncate_repr(unknown_words, 300)}")
    if not metrics["success"]:
        notes.append("no episode succeeded, by a flag in info such as is_success, or by a rewarded end")
    if rates_differ:
        notes.append("success counts a flag at any step, and success_at_end only at the last step")
    if matches_control:
        notes.append("it does about as well with the missions shuffled, so nothing shows that it listens")
    sections: list[Section] = [_build_clip_table(name, clips)] if clips else []
    sections.append(_build_mission_table(name, rows))
    return EvaluationReport(name, metrics, [f"In {name}, {note}." for note in notes], sections, rows)


def _format_rate(metrics: Mapping[str, Any], key: str = "success") -> str:
    if key not in metrics:
        return ""
    text = f"{metrics[key]:.1%} ({metrics[f'{key}_low']:.1%} to {metrics[f'{key}_high']:.1%})"
    final_text = _format_rate(metrics, f"{key}_at_end")
    return f"{text} at any step; {final_text} at the last step" if final_text else text


def build_success_table(results: Sequence[EvaluationReport]) -> Section:
    columns = ["environment", "success", "with missions shuffled", "episodes", "missions trained on"]
    cells = [
        [
            result.title,
            _format_rate(result.metrics),
            _format_rate(result.metrics, "success_shuffled"),
            f"{result['episodes']:,}",
            f"{result['missions_in_training']:,} of {result['missions']:,}",
        ]
        for result in results
    ]
    return Table("Success", "On fresh episodes, with 95% intervals.", columns, cells)


def _build_clip_table(name: str, clips: Mapping[EpisodeResult, Sequence[Any]]) -> Table:
    titles = [f"{'✓' if episode.succeeded else '✗'} {episode.mission}" for episode in clips]
    return Table(
        f"Episodes in {name}",
        "The first successes, and the first failure.",
        titles,
        [[*map(VideoClip, clips.values())]],
    )


def _build_mission_table(name: str, rows: Sequence[Row]) -> Table:
    cells = [
        [
            row["mission"],
            f"{row['episodes']:,}",
            _format_rate(row),
            "yes" if row["in_training"] else "no",
        ]
        for row in sorted(rows, key=lambda row: row["success_high"])[:MAX_LISTED_MISSIONS]
    ]
    caption = f"{len(cells):,} of {len(rows):,} missions, the weakest first."
    return Table(
        f"Each mission in {name}",
        caption,
        ["mission", "episodes", "success", "in training"],
        cells,
    )


def build_learning_curves(history: TrainingHistory) -> list[Section]:
    points = np.reshape(history.curve_points, (-1, POINT_SIZE))
    steps, episode_counts, successes, total_rewards, agreement, final_successes, iteration_counts = points.T
    denominators = np.where(episode_counts > 0, episode_counts, np.nan)
    rates = {"success": successes / denominators} if episode_counts.any() else {}
    if (final_successes != successes).any():
        rates["success at the last step"] = final_successes / denominators
    if agreement.any():
        rates["agreement with the teacher"] = agreement / iteration_counts
    charts: list[Section] = []
    if rates:
        caption = (
            "While training, when most actions are sampled from the policy. Practice episodes are left out."
        )
        lines = {name: values.tolist() for name, values in rates.items()}
        charts.append(LineChart("Learning", caption, "steps", steps.tolist(), lines))
    if episode_counts.any():
        lines = {"reward": (total_rewards / denominators).tolist()}
        charts.append(
            LineChart("Reward", "The sum over an episode.", "steps", steps.tolist(), lines, None, False)
        )
    return charts


def _sample_evenly(missions: Sequence[str], count: int) -> list[str]:
    return [
        missions[index] for index in np.linspace(0, len(missions) - 1, min(count, len(missions))).astype(int)
    ]


def build_gate_plots(
    network: PolicyNetwork, training_missions: Sequence[str], evaluation_missions: Collection[str]
) -> list[Section]:
    """Plot each mission's centered gates as a clustered heat map and by t-SNE, if they vary."""
    from scipy.cluster.hierarchy import leaves_list, linkage
    from sklearn.manifold import TSNE

    new_missions = _sample_evenly(
        sorted({*evaluation_missions} - {*training_missions}), MAX_PLOTTED_MISSIONS // 3
    )
    missions = (
        _sample_evenly(sorted(training_missions), MAX_PLOTTED_MISSIONS - len(new_missions)) + new_missions
    )
    if len(missions) < 3:
        return []
    with torch.no_grad():
        gates = network.compute_gates(network.encode_missions(missions)).numpy()
    if not gates.size or not (gates := gates - gates.mean(axis=0)).any():
        return []
    row_order, column_order = (
        leaves_list(linkage(matrix, "average", optimal_ordering=True)) for matrix in (gates, gates.T)
    )
    token_lists = [missions[index].split() for index in row_order]
    labels = [
        " ".join(tokens[min(count_common_prefix(*token_lists), len(tokens) - 1) :]) for tokens in token_lists
    ]
    gates = gates[row_order][:, column_order]
    is_new = [missions[index] in new_missions for index in row_order]
    points = TSNE(perplexity=min(12, (len(missions) - 1) / 2), random_state=0).fit_transform(gates)
    legend = "Missions in orange were never trained on."
    return [
        Heatmap(
            "Gates by mission",
            "A column for each gate: red is above its mean, and blue below. Like rows and columns are "
            f"together. {legend}",
            labels,
            is_new,
            gates / np.abs(gates).max(),
        ),
        ScatterPlot("Missions by their gates", f"t-SNE of the same rows. {legend}", labels, is_new, points),
    ]
