"""Running one function beside the caller."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


def in_background(function: Callable[[], None], name: str, future: Future[None]) -> None:
    """Run a function on a thread of its own, since an executor takes no work from an exit handler.

    The caller makes the `future`, and so can cancel it or wait for it even if this call is interrupted.
    """

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                function()
                future.set_result(None)
            except BaseException as error:
                future.set_exception(error)

    try:
        threading.Thread(target=run, name=name, daemon=True).start()
    except RuntimeError:  # Python 3.12 starts no thread from an exit handler
        run()
