"""A trained network as a callable, for the user's own environment loop."""

import logging
from collections.abc import Sequence
from typing import Any

import torch

from groundling.act.envs.observations import get_missions
from groundling.act.networks.base import PolicyNetwork


class Policy:
    """Maps a raw observation to an action: `action = policy(observation)`.

    Call `reset` at the start of each episode. The action is the most probable one or, with `sample`, a
    sample. Out-of-vocabulary words are ignored, logged once each, and collected in `unknown_words`.
    """

    def __init__(self, network: PolicyNetwork, sample: bool, seed: int) -> None:
        self._network = network
        self._generator = torch.Generator().manual_seed(seed) if sample else None
        self.unknown_words: set[str] = set()
        self.reset()

    def reset(self) -> None:
        self._episode_steps = torch.zeros(1, dtype=torch.int64)
        self._previous_action = torch.zeros(1, self._network.config.action_spec.output_size)
        self._hidden_state = torch.zeros(1, self._network.hidden_state_size)

    def _warn_of_unknown_words(self, missions: list[str]) -> None:
        if new_words := {*self._network.find_unknown_words(missions)} - self.unknown_words:
            logging.getLogger("groundling").warning(
                "The agent ignores words that were not in training: %s", sorted(new_words)
            )
            self.unknown_words |= new_words

    def __call__(self, observation: Any) -> Any:
        self._warn_of_unknown_words(get_missions([observation], self._network.config.mission_key))
        return Policy.compute_batch_actions([self], [observation])[0]

    @staticmethod
    @torch.no_grad()
    def compute_batch_actions(policies: Sequence[Policy], observations: list[Any]) -> list[Any]:
        """Return each policy's action, in one forward pass. The policies must share a network."""
        network = policies[0]._network
        actions = []
        action_spec = network.config.action_spec
        episode_steps = torch.cat([policy._episode_steps for policy in policies])
        previous_actions = torch.cat([policy._previous_action for policy in policies])
        hidden_state = torch.cat([policy._hidden_state for policy in policies])
        action_params, _, hidden_state = network(
            network.build_inputs(observations, episode_steps, previous_actions), hidden_state
        )
        for index, policy in enumerate(policies):
            action = action_spec.select_actions(action_params[index : index + 1], policy._generator)
            policy._episode_steps = policy._episode_steps + 1
            policy._previous_action = action_spec.to_features(action)
            policy._hidden_state = hidden_state[index : index + 1]
            actions.append(action_spec.to_env_action(action_spec.to_env_actions(action)[0, ...]))
        return actions
