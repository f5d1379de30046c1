"""The ways in which work stops short."""

from __future__ import annotations

import errno


class UsageError(Exception):
    """The request cannot be carried out as given. The message names the cause; the command exits 2."""


class NoRoomError(UsageError):
    """The temporary folder is full. That says nothing about the input at hand, so it ends a sweep too."""


def is_lack_of_room(error: BaseException) -> bool:
    """Tell a write that failed on a full disk, a quota, or a limit on a file's size."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class RunError(Exception):
    """A side gave no answer. That is evidence about the side, so callers turn it into a result."""

    def __init__(self, message: str, *, how: str = "raised", loading: bool = False, frames: str | None = None) -> None:
        super().__init__(message)
        self.how = how
        """One of "raised", "died" and "hung"."""
        self.loading = loading
        """Whether it happened before the side saw any input."""
        self.frames = frames
        """The traceback through the user's own code, if that is what raised."""

    @property
    def is_refusal(self) -> bool:
        """Whether the side loaded, and then raised an error on the input."""
        return self.how == "raised" and not self.loading
