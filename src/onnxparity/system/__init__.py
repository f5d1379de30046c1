"""All that differs between Windows and the POSIX systems. Workers import it, so it keeps to Python 3.8.

`posix.py` says what each name does, and `windows.py` why it is done otherwise there.
"""

from __future__ import annotations

import sys

if sys.platform == "win32":
    from onnxparity.system import windows as _here
else:
    from onnxparity.system import posix as _here

STOP_SIGNALS = _here.STOP_SIGNALS
Child = _here.Child
after_fork = _here.after_fork
crash_without_asking = _here.crash_without_asking
end_with_children = _here.end_with_children
is_unread = _here.is_unread
keep_no_heap = _here.keep_no_heap
lock = _here.lock
release_heap = _here.release_heap
release_pages = _here.release_pages
remove = _here.remove
remove_after_exit = _here.remove_after_exit
resident_bytes = _here.resident_bytes
wait_for_end_of_parent = _here.wait_for_end_of_parent


def command_line(words: list[str]) -> str:
    """Join words into a command that can be pasted into this system's shell."""
    return " ".join(map(_here.quote, words))
