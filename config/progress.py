"""Lets any layer report the progress of a long stage, such as loading weights or warming up.

    with stage("loading weights", total=len(tensors)) as advance:
        for tensor in tensors:
            load(tensor)
            advance(1)

Nothing is shown until a program sets a display, as the command line does on a terminal.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from stepfuse.config.long_work import pause

Advance = Callable[[float], None]
"""Adds to the amount that is done, in the unit of the stage's total."""
Display = Callable[[str, float], AbstractContextManager[Advance]]
"""Takes a stage's name and total, and shows the stage while its context is open."""

_display: Display | None = None


@contextmanager
def stage(name: str, total: float) -> Iterator[Advance]:
    """Entering it is a `pause`, and so is each call of the function that it gives."""
    pause()
    with _display(name, total) if _display else nullcontext() as show:

        def advance(amount: float) -> None:
            pause()
            if show:
                show(amount)

        yield advance


@contextmanager
def shown_by(display: Display | None) -> Iterator[None]:
    """Meanwhile, `display` shows the stages of every thread."""
    global _display
    before, _display = _display, display
    try:
        yield
    finally:
        _display = before
