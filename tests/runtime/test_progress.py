import io
import re

from groundling.runtime import progress


def test_progress_shows_rate_and_time_left(monkeypatch):
    monkeypatch.setattr(progress, "INITIAL_DELAY_SECONDS", 0)
    with progress.show_progress(log := io.StringIO()):
        assert list(progress.track_progress("abc", "Reading")) == ["a", "b", "c"]
    assert re.match(r"Reading: 1 of 3, [\d,.]+ a second, \d+ s left", log.getvalue())
