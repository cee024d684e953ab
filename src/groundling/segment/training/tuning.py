"""Selection of the features and the emission weight, on held-out annotated episodes.

The frames of a smooth signal are correlated, and need a low weight. Those of a noisy signal are not, and
their variance features are uninformative.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from groundling.segment.features import numeric_features
from groundling.segment.hsmm.gaussian_emissions import GaussianEmissions
from groundling.segment.hsmm.model import (
    FeatureConfig,
    ParsedEpisode,
    compute_skill_posteriors,
    fit_numeric_hsmm,
)

MIN_EMISSION_WEIGHT = 0.07
MAX_EMISSION_WEIGHT = 0.8
# The median margin, in nats, of a frame's best skill. A larger one indicates correlated frames, and lowers
# the emission weight.
TARGET_MARGIN = 4.5
MAX_NOISE_AUTOCORRELATION = 0.5  # at lag 1; up to this, variation within a segment is white noise
MAX_LOG_VARIANCE_STD = 0.7  # across segments; up to this, the noise variance counts as constant
FOLD_COUNT = 3
MAX_VALIDATION_FRAMES = 3000  # in each fold
MAX_TRAINING_FRAMES = 10_000
MIN_ERROR_REDUCTION = 0.25  # the fraction of errors that a config must remove to beat the previous one


def subsample_examples(examples: Sequence[ParsedEpisode], frame_count: int) -> list[ParsedEpisode]:
    """Return evenly spaced `examples` with about `frame_count` frames in total."""
    return list(examples[:: max(1, round(sum(encoded.frame_count for encoded, _ in examples) / frame_count))])


def _compute_autocorrelation(examples: Sequence[ParsedEpisode], channel_count: int) -> float | None:
    """Return the lag-1 autocorrelation within segments, or None unless their variances are similar."""
    levels = [
        encoded.features[start:end, :channel_count]
        for encoded, parse in subsample_examples(examples, MAX_TRAINING_FRAMES)
        for start, end in zip(parse.starts, parse.ends, strict=True)
        if end - start > numeric_features.WINDOW_FRAMES
    ]
    residuals = [level - level.mean(axis=0) for level in levels]
    if not residuals:
        return None
    log_variances = np.log([residual.var(axis=0) + numeric_features.VARIANCE_FLOOR for residual in residuals])
    if log_variances.std(axis=0).mean() > MAX_LOG_VARIANCE_STD:
        return None
    autocovariance = sum(np.sum(residual[1:] * residual[:-1]) for residual in residuals)
    return float(autocovariance / (1e-9 + sum(np.sum(residual**2) for residual in residuals)))


def is_piecewise_constant(examples: Sequence[ParsedEpisode], channel_count: int) -> bool:
    """Return whether segments are constant levels plus uniform white noise, so that other features would
    mislead.
    """
    autocorrelation = _compute_autocorrelation(examples, channel_count)
    return autocorrelation is not None and autocorrelation <= MAX_NOISE_AUTOCORRELATION


def _compute_median_margin(examples: Sequence[ParsedEpisode], skill_count: int, feature_count: int) -> float:
    hsmm = fit_numeric_hsmm(examples, [], skill_count, FeatureConfig(feature_count, 1.0))
    assert isinstance(hsmm.emissions, GaussianEmissions)
    densities = hsmm.emissions.compute_log_densities(np.vstack([encoded.features for encoded, _ in examples]))
    top_two = np.sort(densities.reshape(len(densities), skill_count, -1).max(axis=2))[:, -2:]
    return float(np.median(np.ptp(top_two, axis=1)))


def list_feature_configs(
    examples: Sequence[ParsedEpisode], skill_count: int, channel_count: int
) -> list[FeatureConfig]:
    """Return the candidate configs, with the default one first."""
    feature_count = examples[0].encoded.features.shape[1]
    autocorrelation = _compute_autocorrelation(examples, channel_count)
    margin = _compute_median_margin(
        subsample_examples(examples, MAX_TRAINING_FRAMES), skill_count, feature_count
    )
    weight = float(np.clip((TARGET_MARGIN / (margin + 1e-9)) ** 2, MIN_EMISSION_WEIGHT, MAX_EMISSION_WEIGHT))
    configs = [
        FeatureConfig(feature_count, weight),
        FeatureConfig(feature_count, min(3 * weight, MAX_EMISSION_WEIGHT)),
    ]
    if autocorrelation is not None:
        configs.insert(
            1 if autocorrelation > MAX_NOISE_AUTOCORRELATION else 0,
            FeatureConfig(channel_count, min(2 * (1 - autocorrelation), MAX_EMISSION_WEIGHT)),
        )
    return configs


def select_feature_config(
    examples: Sequence[ParsedEpisode], skill_count: int, configs: Sequence[FeatureConfig]
) -> FeatureConfig:
    """Return the config with the fewest cross-validated frame errors, preferring earlier ones."""
    errors = np.ones(len(configs))
    for fold in range(min(FOLD_COUNT, len(examples)) if len(examples) > 1 else 0):
        training = subsample_examples(
            [example for index, example in enumerate(examples) if index % FOLD_COUNT != fold],
            MAX_TRAINING_FRAMES,
        )
        training_skills = np.concatenate([parse.skills for _, parse in training])
        hsmm_by_feature_count = {
            feature_count: fit_numeric_hsmm(training, [], skill_count, FeatureConfig(feature_count, 1.0))
            for feature_count in dict(configs)
        }
        for encoded, parse in subsample_examples(examples[fold::FOLD_COUNT], MAX_VALIDATION_FRAMES):
            expected = parse.to_frame_states(encoded.frame_count)[:MAX_VALIDATION_FRAMES] // parse.phase_count
            truncated = encoded._replace(features=encoded.features[:MAX_VALIDATION_FRAMES])
            for index, (feature_count, weight) in enumerate(
                configs if len(expected) >= parse.phase_count else ()
            ):
                hsmm = replace(hsmm_by_feature_count[feature_count], emission_weight=weight)
                probabilities = compute_skill_posteriors(
                    hsmm.compute_scores(truncated), hsmm.durations, hsmm.graph, hsmm.phase_count
                )
                errors[index] += np.sum(
                    (probabilities.argmax(axis=1) != expected)[np.isin(expected, training_skills)]
                )
    return configs[int(np.argmin(errors / (1 - MIN_ERROR_REDUCTION) ** np.arange(len(configs))))]
