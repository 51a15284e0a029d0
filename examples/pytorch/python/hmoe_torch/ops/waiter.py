"""Gloo's sends and receives only complete inside a blocking wait(), so a thread waits while hmoe polls."""

import atexit
import contextlib
import queue
import threading
import weakref
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

Finish = Callable[[str, list[int]], None]  # takes the cause of a failure, or "", and the peers to blame
Works = list[tuple[int, dist.Work]]  # each with its peer

GROUPS_TIMEOUT = timedelta(0)  # as a wait takes it
SHORTEST_WAIT = timedelta(milliseconds=1)
EXIT_SECONDS = 2  # far more than a woken thread needs, and no hang if it never wakes


class Waiter:
    def __init__(self, patience: timedelta = GROUPS_TIMEOUT) -> None:
        self._patience = patience
        self._batches: queue.SimpleQueue[tuple[Works, Finish] | None] = queue.SimpleQueue()
        self._awaited: dist.Work | None = None
        self._thread = threading.Thread(target=self._run, name="hmoe-gloo", daemon=True)
        self._thread.start()
        _waiters.add(self)

    def add(self, works: Works, finish: Finish) -> None:
        self._batches.put((works, finish))

    def release_later(self, held: object) -> None:
        """Keeps `held` alive until Gloo has finished with every batch that has been added."""

        def finish(_cause: object, _suspects: object, _held: object = held) -> None:
            pass

        self.add([], finish)

    def close(self) -> None:
        """The thread ends after its last batch. After a timeout, that may be never."""
        self._batches.put(None)

    def stop(self) -> None:
        """Ends the thread now. If it is stuck, a wait that times out frees it by closing the sockets."""
        self.close()
        if (stuck := self._awaited) is not None:
            with contextlib.suppress(RuntimeError):
                stuck.wait(SHORTEST_WAIT)
        self._thread.join(EXIT_SECONDS)

    def _run(self) -> None:
        while batch := self._batches.get():
            self._await(*batch)
            del batch  # or it would be held until the next one comes

    def _await(self, works: Works, finish: Finish) -> None:
        cause, suspects = "", []
        try:
            while works:
                peer, self._awaited = works.pop()
                self._awaited.wait(self._patience)
        except RuntimeError as failure:
            cause, suspects = f"Gloo failed: {failure}", [peer]
        self._awaited = None
        works.clear()  # Gloo leaves a message's memory alone once its work is gone
        finish(cause, suspects)


_waiters: weakref.WeakSet[Waiter] = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    """A thread that returns from Gloo while the interpreter shuts down aborts the process."""
    for waiter in list(_waiters):
        waiter.stop()
