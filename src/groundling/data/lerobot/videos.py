"""The video file of each episode of a LeRobot data set."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from groundling.data.lerobot.metadata import INFO_PATH, format_episode_path, read_json, read_metadata_rows


class EpisodeVideo(NamedTuple):
    path: Path
    offset_seconds: float  # v3 stores many episodes in one file


def find_episode_videos(directory: Path) -> dict[str, EpisodeVideo]:
    """Return the video of the first camera that has a file, by episode name."""
    info = read_json(directory / INFO_PATH)
    videos: dict[str, EpisodeVideo] = {}
    cameras = [name for name, feature in info.get("features", {}).items() if feature.get("dtype") == "video"]
    for row in read_metadata_rows(directory, "episodes", ["stats/"]):
        for camera in reversed(cameras):
            with suppress(LookupError, TypeError, ValueError, AttributeError):
                path = format_episode_path(info, row["episode_index"], row, camera)
                if not path.anchor and ".." not in path.parts and (directory / path).is_file():
                    offset = row.get(f"videos/{camera}/from_timestamp") or 0
                    videos[str(row["episode_index"])] = EpisodeVideo(directory / path, float(offset))
    return videos
