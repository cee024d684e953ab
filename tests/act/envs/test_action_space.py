"""Action sampling and encoding."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from groundling.act.envs.action_space import ActionSpec

seeds = st.integers(0, 2**31)


THREE_ACTIONS = ActionSpec.from_space(spaces.Discrete(3))


@given(
    seeds,
    st.sampled_from(
        [
            spaces.Discrete(4, start=-1),
            spaces.MultiDiscrete([2, 5]),
            spaces.MultiBinary(3),
            spaces.Box(-3, 5, (2, 2)),
            spaces.Box(0, np.inf, (2,)),
        ]
    ),
)
def test_sampled_actions_are_valid_and_log_probs_match_pytorch(seed, space):
    action_spec = ActionSpec.from_space(space)
    generator = torch.Generator().manual_seed(seed)
    action_params = torch.randn(
        5, action_spec.output_size * (2 - action_spec.is_discrete), generator=generator
    )
    encoded_actions = action_spec.select_actions(action_params, generator)
    actions = action_spec.to_env_actions(encoded_actions)
    assert all(space.contains(action_spec.to_env_action(action)) for action in actions)
    np.testing.assert_allclose(
        action_spec.to_env_actions(action_spec.encode_actions(actions, "its")), actions, atol=1e-5
    )
    if action_spec.is_discrete:
        distributions = [
            torch.distributions.Categorical(logits=logits)
            for logits in action_params.split(action_spec._choice_counts, 1)
        ]
    else:
        distributions = [
            torch.distributions.Normal(mean, log_std.exp())
            for mean, log_std in zip(*action_params.T.chunk(2), strict=True)
        ]
    log_probs = sum(
        distribution.log_prob(column)
        for distribution, column in zip(distributions, encoded_actions.T, strict=True)
    )
    torch.testing.assert_close(
        action_spec.evaluate_actions(action_params, encoded_actions),
        (log_probs, sum(distribution.entropy() for distribution in distributions)),
    )


def test_sampled_action_frequencies_match_their_probabilities():
    actions = THREE_ACTIONS.select_actions(
        torch.tensor([0.1, 0.3, 0.6]).log().expand(20_000, 3), torch.Generator().manual_seed(0)
    )
    assert (actions[:, 0].bincount() / 20_000).tolist() == pytest.approx([0.1, 0.3, 0.6], abs=0.015)
