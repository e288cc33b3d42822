import threading
from pathlib import Path

from kombu.transport import filesystem

from workers.queue import make_celery, wake_workers
from workers.settings import Settings


def test_an_embedded_message_appears_whole(tmp_path, monkeypatch):
    messages, seen_while_writing, lock = tmp_path / "queue/messages", [], filesystem.lock

    def watching_lock(file, flags):
        if file.name.endswith(".msg"):
            seen_while_writing.append(Path(file.name).parent == messages)
        lock(file, flags)

    monkeypatch.setattr(filesystem, "lock", watching_lock)
    celery = make_celery(Settings(data_dir=tmp_path))
    senders = [threading.Thread(target=wake_workers, args=(celery, ["tosa"])) for _ in range(8)]
    for step in (threading.Thread.start, threading.Thread.join):
        for sender in senders:
            step(sender)
    assert seen_while_writing == [False] * 8
    assert [message.stat().st_size > 0 for message in messages.iterdir()] == [True] * 8
