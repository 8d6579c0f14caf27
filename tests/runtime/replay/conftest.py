import pytest

from firesteel.runtime.replay.recording import Recording
from tests.runtime.replay import stand_in


@pytest.fixture(autouse=True)
def replays(device, monkeypatch):
    """Each recording that has been replayed, in order. On the CPU a stand-in records."""
    seen, replay = [], Recording.replay

    def counted(recording, *arguments):
        outputs = replay(recording, *arguments)
        seen.extend([] if outputs is None else [recording])
        return outputs

    monkeypatch.setattr(Recording, "replay", counted)
    if device == "cpu":
        stand_in.install(monkeypatch)
    return seen
