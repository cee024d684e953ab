"""The compiled kernels of `RuleScorer`. docs/follow.md describes the model.

Candidate rules are the rows of a `FeatureMatrix`, passed as (`features`, `row_starts`, `columns`,
`values`, `value_indices`). All learned parameters are in one `HashTable`, passed as (`keys`, `weights`). A
kernel that writes to the table returns the number of entries that it added.

The loop indices are `w` for words, `v` for values, `t` for tokens, `f` for features, `g` for n-grams and
`c` for contexts.
"""

import numpy as np
from numpy.typing import NDArray

from groundling.data.array_types import Float64Array
from groundling.follow.scoring.features import ROLE_BITS, FeatureRole
from groundling.follow.scoring.hash_table import (
    KeyArray,
    WeightArray,
    add_to_entry,
    combine_hashes,
    find_slot,
)
from groundling.runtime.jit import jit

Indices = NDArray[np.int32]

ROLE_COUNT = len(FeatureRole)
ROLE_MASK = (1 << ROLE_BITS) - 1
LAST_NAMING_ROLE = int(FeatureRole.COUNT)

# The lexicon: the log-odds that a word names a value.
PRIOR_LOG_ODDS = -2.6
EXACT_MATCH_LOG_ODDS = 5.0
MISS_PROBABILITY = 0.1  # p(a value is absent from the change | a word names it)
UNNAMED_RATE_FACTOR = 0.5  # p(symbol occurs | unnamed) / its base rate; for positions the factor is 1
EXCLUSIVITY = 0.9  # how strongly a value's existing name suppresses its alignment with other words

# Mention types: any, first, last, only, in between, and unmentioned although the value has a name.
MENTION_TYPE_COUNT = 6
CONTEXT_WEIGHTS = np.array([1.5, 1.0, 1.0, 1.0])  # previous, next, second previous and first word
BASE_POINTER_WEIGHTS = np.zeros((MENTION_TYPE_COUNT, ROLE_COUNT))
BASE_POINTER_WEIGHTS[0, [FeatureRole.TAG, FeatureRole.SYMBOL]] = 1.5
BASE_POINTER_WEIGHTS[
    0,
    [
        FeatureRole.AFFECTED_LINE,
        FeatureRole.AFFECTED_POSITION,
        FeatureRole.ALL_AFFECTED,
        FeatureRole.COUNT,
        FeatureRole.POSITION,
    ],
] = 0.7
BASE_POINTER_WEIGHTS[5, FeatureRole.SYMBOL] = 1.0

MIN_WEIGHT_UPDATE = 1e-3

# The types of lexicon statistic in the hash table. Saved models depend on these numbers.
_EXAMPLE_COUNT = 1
_WORD_COUNT = 2
_VALUE_COUNT = 3
_COOCCURRENCE_COUNT = 4
_LOG_LIKELIHOOD_RATIO = 5
_ALIGNMENT_COUNT = 6
_TOTAL_ALIGNMENT_COUNT = 7


@jit
def build_feature_matrix(
    feature_hashes: KeyArray, part_sizes: KeyArray
) -> tuple[KeyArray, Indices, Indices, KeyArray, Indices]:
    """Return the fields of a `FeatureMatrix`, indexing the distinct features and values.

    `feature_hashes` is a concatenation of parts with the lengths `part_sizes`. Each row has two parts.
    """
    capacity = 64
    while capacity < 3 * len(feature_hashes):
        capacity *= 2
    slot_keys = np.zeros(capacity, np.int64)
    slot_ids = np.empty(capacity, np.int32)
    features = np.empty(len(feature_hashes), np.int64)
    values = np.empty(len(feature_hashes), np.int64)
    value_indices = np.empty(len(feature_hashes), np.int32)
    last_row = np.empty(len(feature_hashes), np.int32)  # by feature, to skip duplicates within a row
    row_starts = np.zeros(len(part_sizes) // 2 + 1, np.int32)
    columns = np.empty(len(feature_hashes), np.int32)
    feature_count = value_count = read_offset = write_offset = 0
    for row in range(len(row_starts) - 1):
        end = read_offset + part_sizes[2 * row] + part_sizes[2 * row + 1]
        for feature in feature_hashes[read_offset:end]:
            key = combine_hashes(feature, np.int64(0))
            slot = find_slot(slot_keys, key)
            if slot_keys[slot] == 0:
                slot_keys[slot], slot_ids[slot] = key, feature_count
                features[feature_count] = feature
                last_row[feature_count] = -1
                value_indices[feature_count] = -1
                if feature & ROLE_MASK:
                    key = combine_hashes(feature >> ROLE_BITS, np.int64(1))
                    value_slot = find_slot(slot_keys, key)
                    if slot_keys[value_slot] == 0:
                        slot_keys[value_slot], slot_ids[value_slot] = key, value_count
                        values[value_count] = feature >> ROLE_BITS
                        value_count += 1
                    value_indices[feature_count] = slot_ids[value_slot]
                feature_count += 1
            column = slot_ids[slot]
            if last_row[column] != row:
                last_row[column] = row
                columns[write_offset] = column
                write_offset += 1
        read_offset = end
        row_starts[row + 1] = write_offset
    return (
        features[:feature_count].copy(),
        row_starts,
        columns[:write_offset].copy(),
        values[:value_count].copy(),
        value_indices[:feature_count].copy(),
    )


@jit
def _make_key(statistic: int, first: int, second: int) -> int:
    return combine_hashes(combine_hashes(statistic, first), second)


@jit
def compute_word_alignments(
    keys: KeyArray,
    weights: WeightArray,
    word_hashes: KeyArray,
    values: KeyArray,
    lexicon_evidence: WeightArray,
) -> tuple[Float64Array, Float64Array]:
    """Return p(word names value), of shape (words, values), and p(an absent word names value) by value.

    `lexicon_evidence` is the current example's contribution to the table, which is left out. It is empty
    if the example has not contributed.
    """
    zero = np.int64(0)
    other_name_probs = np.zeros(len(values))
    for v in range(len(values)):
        key = _make_key(np.int64(_TOTAL_ALIGNMENT_COUNT), zero, values[v])
        alignment_count = np.float64(weights[find_slot(keys, key)])
        if alignment_count > 1e-3:
            for word_hash in word_hashes:
                key = _make_key(np.int64(_ALIGNMENT_COUNT), word_hash, values[v])
                alignment_count -= weights[find_slot(keys, key)]
            value_count = weights[find_slot(keys, _make_key(np.int64(_VALUE_COUNT), zero, values[v]))]
            other_name_probs[v] = min(max(alignment_count / (value_count + 0.01), 0.0), 1.0)
    alignment_probs = np.empty((len(word_hashes), len(values)))
    for w in range(len(word_hashes)):
        key = _make_key(np.int64(_WORD_COUNT), word_hashes[w], zero)
        word_count = weights[find_slot(keys, key)] - (1.0 if lexicon_evidence.size else 0.0)
        base_log_odds = PRIOR_LOG_ODDS + word_count * np.log(MISS_PROBABILITY)
        max_log_odds = 0.0
        for v in range(len(values)):
            key = _make_key(np.int64(_LOG_LIKELIHOOD_RATIO), word_hashes[w], values[v])
            alignment_probs[w, v] = base_log_odds + weights[find_slot(keys, key)]
            alignment_probs[w, v] -= lexicon_evidence[w, v] if lexicon_evidence.size else 0.0
            alignment_probs[w, v] += EXACT_MATCH_LOG_ODDS if values[v] >> 1 == word_hashes[w] else 0.0
            max_log_odds = max(max_log_odds, alignment_probs[w, v])
        normalizer = np.exp(-max_log_odds)
        for v in range(len(values)):
            log_odds = alignment_probs[w, v] - max_log_odds
            odds = np.exp(log_odds) if log_odds > -12 else 0.0
            alignment_probs[w, v] = odds * (1 - EXCLUSIVITY * other_name_probs[v])
            normalizer += alignment_probs[w, v]
        for v in range(len(values)):
            alignment_probs[w, v] /= normalizer
    return alignment_probs, other_name_probs


@jit
def compute_mention_strengths(
    alignment_probs: Float64Array, other_name_probs: Float64Array, token_indices: KeyArray
) -> Float64Array:
    """Return each value's mention strength by context: shape (MENTION_TYPE_COUNT + 4 * tokens, values)."""
    token_count, value_count = len(token_indices), alignment_probs.shape[1]
    strengths = np.zeros((MENTION_TYPE_COUNT + 4 * token_count, value_count))
    no_mention_before, no_mention_after = np.ones(token_count), np.ones(token_count)
    for t in range(1, token_count):
        no_mention_before[t] = no_mention_before[t - 1] * (1 - alignment_probs[token_indices[t - 1]].sum())
        no_mention_after[token_count - 1 - t] = no_mention_after[token_count - t] * (
            1 - alignment_probs[token_indices[token_count - t]].sum()
        )
    for v in range(value_count):
        for t in range(token_count):
            prob = alignment_probs[token_indices[t], v]
            is_first_prob = no_mention_before[t]
            is_last_prob = no_mention_after[t]
            strengths[0, v] += prob
            strengths[1, v] += prob * is_first_prob * (1 - is_last_prob)
            strengths[2, v] += prob * (1 - is_first_prob) * is_last_prob
            strengths[3, v] += prob * is_first_prob * is_last_prob
            strengths[4, v] += prob * (1 - is_first_prob) * (1 - is_last_prob)
            for context in range(4):
                strengths[MENTION_TYPE_COUNT + 4 * t + context, v] = prob * CONTEXT_WEIGHTS[context]
        strengths[5, v] = -other_name_probs[v] * (1 - min(strengths[0, v], 1.0))
    return strengths


@jit
def compute_candidate_scores(
    keys: KeyArray, weights: WeightArray,
    ngram_hashes: KeyArray, ngram_weights: Float64Array, context_hashes: KeyArray, strengths: Float64Array,
    features: KeyArray, row_starts: Indices, columns: Indices, value_indices: Indices,
) -> Float64Array:  # fmt: skip
    """Return each row's score: the sum of its features' text weights and pointer weights."""
    feature_weights = np.zeros(len(features))
    for g in range(len(ngram_hashes)):
        for f in range(len(features)):
            feature_weights[f] += (
                ngram_weights[g] * weights[find_slot(keys, combine_hashes(ngram_hashes[g], features[f]))]
            )
    role_weights = np.empty(ROLE_COUNT)
    for c in range(len(context_hashes)):
        for role in range(ROLE_COUNT):
            role_weights[role] = weights[find_slot(keys, combine_hashes(context_hashes[c], role))]
            role_weights[role] += BASE_POINTER_WEIGHTS[c, role] if c < MENTION_TYPE_COUNT else 0.0
        for f in range(len(features)):
            if value_indices[f] >= 0:
                feature_weights[f] += strengths[c, value_indices[f]] * role_weights[features[f] & ROLE_MASK]
    scores = np.zeros(len(row_starts) - 1)
    for row in range(len(scores)):
        for column in columns[row_starts[row] : row_starts[row + 1]]:
            scores[row] += feature_weights[column]
    return scores


@jit
def compute_column_sums(
    row_starts: Indices, columns: Indices, row_weights: Float64Array, column_count: int
) -> Float64Array:
    """Return `row_weights @ matrix` for the binary matrix (`row_starts`, `columns`)."""
    sums = np.zeros(column_count)
    for row in range(len(row_weights)):
        for column in columns[row_starts[row] : row_starts[row + 1]]:
            sums[column] += row_weights[row]
    return sums


@jit
def compute_score_gradients(
    scores: Float64Array, correct_mask: NDArray[np.bool_], label_noise: float
) -> Float64Array:
    """Return the gradient of log(label_noise + softmax(scores) @ correct_mask) with respect to `scores`."""
    max_score = -np.inf
    normalizer = correct_mass = 0.0
    for score in scores:
        max_score = max(max_score, score)
    gradients = np.empty(len(scores))
    for row in range(len(scores)):
        gradients[row] = np.exp(scores[row] - max_score)
        normalizer += gradients[row]
        correct_mass += gradients[row] if correct_mask[row] else 0.0
    for row in range(len(scores)):
        gradients[row] *= ((1.0 if correct_mask[row] else 0.0) - correct_mass / normalizer) / (
            correct_mass + label_noise * normalizer
        )
    return gradients


@jit
def update_counts(
    keys: KeyArray, weights: WeightArray, word_hashes: KeyArray, values: KeyArray, value_probs: Float64Array
) -> int:
    """Add one example to the counts of examples, words, values and their co-occurrences."""
    zero = np.int64(0)
    new_entry_count = add_to_entry(keys, weights, _make_key(np.int64(_EXAMPLE_COUNT), zero, zero), 1.0)
    for word_hash in word_hashes:
        new_entry_count += add_to_entry(keys, weights, _make_key(np.int64(_WORD_COUNT), word_hash, zero), 1.0)
    for v in range(len(values)):
        if value_probs[v]:
            new_entry_count += add_to_entry(
                keys, weights, _make_key(np.int64(_VALUE_COUNT), zero, values[v]), value_probs[v]
            )
            for word_hash in word_hashes:
                new_entry_count += add_to_entry(
                    keys,
                    weights,
                    _make_key(np.int64(_COOCCURRENCE_COUNT), word_hash, values[v]),
                    value_probs[v],
                )
    return new_entry_count


@jit
def _update_lexicon(
    keys: KeyArray,
    weights: WeightArray,
    word_hashes: KeyArray,
    values: KeyArray,
    value_probs: Float64Array,
    alignment_probs: Float64Array,
    lexicon_evidence: WeightArray,
) -> int:
    """Recompute the example's `lexicon_evidence` in place, discounting values that other words explain."""
    zero = np.int64(0)
    new_entry_count = 0
    example_count = weights[find_slot(keys, _make_key(np.int64(_EXAMPLE_COUNT), zero, zero))]
    for v in range(len(values)):
        if not value_probs[v]:
            continue
        value_count = weights[find_slot(keys, _make_key(np.int64(_VALUE_COUNT), zero, values[v]))]
        base_rate = (value_count + 0.3) / (example_count + 1)
        prob_if_unnamed = min(base_rate, 0.999) * (1.0 if values[v] & 1 else UNNAMED_RATE_FACTOR)
        prob_if_named = 1 - MISS_PROBABILITY + MISS_PROBABILITY * prob_if_unnamed
        unnamed_prob = 1.0
        for w in range(len(word_hashes)):
            unnamed_prob *= 1.000001 - alignment_probs[w, v]
        for w in range(len(word_hashes)):
            other_word_prob = max(1 - unnamed_prob / (1.000001 - alignment_probs[w, v]), 0.0)
            prob_without_word = other_word_prob * prob_if_named + (1 - other_word_prob) * prob_if_unnamed
            present_ratio = value_probs[v] * prob_if_named / prob_without_word
            absent_ratio = (1 - value_probs[v]) * (1 - prob_if_named) / (1 - prob_without_word)
            likelihood_ratio = present_ratio + absent_ratio
            log_ratio = np.log(likelihood_ratio / MISS_PROBABILITY)
            delta = log_ratio - lexicon_evidence[w, v]
            new_entry_count += add_to_entry(
                keys, weights, _make_key(np.int64(_LOG_LIKELIHOOD_RATIO), word_hashes[w], values[v]), delta
            )
            lexicon_evidence[w, v] = log_ratio
            # The alignment count is the co-occurrence count times the posterior p(word names value).
            odds = alignment_probs[w, v] * likelihood_ratio
            key = _make_key(np.int64(_COOCCURRENCE_COUNT), word_hashes[w], values[v])
            cooccurrence_count = weights[find_slot(keys, key)]
            key = _make_key(np.int64(_ALIGNMENT_COUNT), word_hashes[w], values[v])
            alignment_count = cooccurrence_count * odds / (odds + 1.000001 - alignment_probs[w, v])
            delta = alignment_count - weights[find_slot(keys, key)]
            new_entry_count += add_to_entry(keys, weights, key, delta)
            new_entry_count += add_to_entry(
                keys, weights, _make_key(np.int64(_TOTAL_ALIGNMENT_COUNT), zero, values[v]), delta
            )
    return new_entry_count


@jit
def run_dual_ascent_step(
    keys: KeyArray, weights: WeightArray,
    learning_rate: float, text_inverse_l2: float, pointer_inverse_l2: float, label_noise: float,
    word_hashes: KeyArray, token_indices: KeyArray,
    ngram_hashes: KeyArray, ngram_weights: Float64Array, context_hashes: KeyArray,
    features: KeyArray, row_starts: Indices, columns: Indices, values: KeyArray, value_indices: Indices,
    prior_scores: Float64Array, correct_mask: NDArray[np.bool_], value_probs: Float64Array,
    lexicon_evidence: WeightArray, text_dual: WeightArray, pointer_dual: WeightArray,
) -> int:  # fmt: skip
    """Take one dual ascent step on one example, moving its dual variables toward its scaled gradient.

    The arguments are the table, the last four fields of `TrainingConfig`, an `EncodedUtterance`, a
    `FeatureMatrix`, and the last six fields of `TrainingExample`. The last three are updated in place.
    """
    alignment_probs, other_name_probs = compute_word_alignments(
        keys, weights, word_hashes, values, lexicon_evidence
    )
    new_entry_count = (
        _update_lexicon(keys, weights, word_hashes, values, value_probs, alignment_probs, lexicon_evidence)
        if lexicon_evidence.size
        else 0
    )
    strengths = compute_mention_strengths(alignment_probs, other_name_probs, token_indices)
    scores = compute_candidate_scores(
        keys,
        weights,
        ngram_hashes,
        ngram_weights,
        context_hashes,
        strengths,
        features,
        row_starts,
        columns,
        value_indices,
    )
    for row in range(len(scores)):
        scores[row] += prior_scores[row]
    gradient = compute_column_sums(
        row_starts, columns, compute_score_gradients(scores, correct_mask, label_noise), len(features)
    )
    for f in range(len(features)):
        delta = learning_rate * (text_inverse_l2 * gradient[f] - text_dual[f])
        if abs(delta) > MIN_WEIGHT_UPDATE:
            text_dual[f] += delta
            for g in range(len(ngram_hashes)):
                new_entry_count += add_to_entry(
                    keys, weights, combine_hashes(ngram_hashes[g], features[f]), delta * ngram_weights[g]
                )
    for c in range(len(context_hashes)):
        role_gradients = np.zeros(ROLE_COUNT)
        for f in range(len(features)):
            if value_indices[f] >= 0:
                role_gradients[features[f] & ROLE_MASK] += strengths[c, value_indices[f]] * gradient[f]
        for role in range(ROLE_COUNT):
            delta = learning_rate * (pointer_inverse_l2 * role_gradients[role] - pointer_dual[c, role])
            if abs(delta) > MIN_WEIGHT_UPDATE:
                pointer_dual[c, role] += delta
                new_entry_count += add_to_entry(keys, weights, combine_hashes(context_hashes[c], role), delta)
    return new_entry_count
