import os

from baton.storage import cache


def test_what_was_just_used_outlasts_what_was_written_later(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cache, "_MOST_REMEMBERED", 1)
    cache.remembered("things", "used", lambda: "kept")
    (used,) = tmp_path.glob("baton/things/*")
    cache.remembered("things", "unused", lambda: "kept")
    for path in tmp_path.glob("baton/things/*"):
        os.utime(path, (1, 1) if path == used else (2, 2))
    cache.remembered("things", "used", lambda: "made again")
    cache.remembered("things", "new", lambda: "kept")
    found = [cache.remembered("things", name, lambda: "made again") for name in ("used", "unused")]
    assert found == ["kept", "made again"]
