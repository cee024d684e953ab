"""LeRobot data sets, v2.0 to v3.0."""

from groundling.data.lerobot.episode_reader import read
from groundling.data.lerobot.metadata import is_dataset, read_tasks

__all__ = ["is_dataset", "read", "read_tasks"]
