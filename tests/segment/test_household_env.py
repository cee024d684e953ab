import numpy as np
from gymnasium.utils.env_checker import check_env

from groundling.worlds.household.env import HouseholdEnv


def test_env_passes_gymnasium_checker_without_display(monkeypatch):
    """Field report 2."""
    monkeypatch.delenv("DISPLAY", raising=False)
    check_env(HouseholdEnv(), skip_render_check=True)
    env = HouseholdEnv(render_mode="ansi")
    visible = env.reset(seed=0)[0]["things"]
    assert env.step("RotateLeft")[0]["things"] != visible
    assert len(visible) < len(env.house.object_types)
    assert sum(map(env.render().count, "^>v<")) == 1


def test_reset_of_used_env_matches_new_env():
    used_env = HouseholdEnv()
    for seed in range(200):
        np.testing.assert_equal(used_env.reset(seed=seed)[0], HouseholdEnv().reset(seed=seed)[0])
        used_env.step("MoveAhead")
