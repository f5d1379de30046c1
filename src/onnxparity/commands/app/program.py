"""Running the user's program under a recorder, with other files swapped in. The user's own are never touched."""

import math
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxparity import progress, system
from onnxparity.errors import UsageError
from onnxparity.limits import DEFAULT_RECORDING_BYTES
from onnxparity.once import once
from onnxparity.recordings import manifest
from onnxparity.recordings.calls import Calls
from onnxparity.recordings.manifest import Manifest
from onnxparity.recordings.program import cannot_start, nothing_recorded, recording_variables
from onnxparity.sides.workspace import Workspace
from onnxparity.wording import listing, one_line

_SHELL_WORDS = {"|", "||", "&&", ";", "<", ">", ">>", "2>", "2>&1"}
_MOST_SLOWDOWN = 20
"""Past this many times its first run, and the timeout, a program has hung. Float16 as written is slow on a CPU."""
_SHOWN_LINES = 12


def words_of(command: str | Sequence[str]) -> list[str]:
    """Split a command as a shell would, though none runs it."""
    words = list(map(os.fspath, command))
    if isinstance(command, str):
        lexer = shlex.shlex(command, posix=True)
        lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", "" if sys.platform == "win32" else "\\"
        try:
            words = list(lexer)
        except ValueError as error:
            raise UsageError(f"cannot read the command of --app: {error}") from None
        if found := _SHELL_WORDS.intersection(words):
            raise UsageError(f"--app runs its command with no shell, so {found.pop()} does not work: use a script")
    if not words:
        raise UsageError('--app takes a command, such as "python app.py"')
    return words


@dataclass(frozen=True)
class ProgramRun:
    folder: Path
    manifest: Manifest
    seconds: float
    failure: str | None
    """How it ended, if not well."""
    errors: list[str]
    """The last lines on its stderr."""

    def calls_of(self, file: str) -> Calls:
        return Calls(self.folder, self.manifest, file, self.manifest.calls_of(file))

    @property
    def last_words(self) -> str:
        return one_line(self.errors[-1]) if self.errors else ""


class Program:
    def __init__(self, words: list[str], files: Mapping[str, Path], workspace: Workspace) -> None:
        """`files` are the reference's, by the names that their calls are recorded under."""
        self._words, self._files, self._workspace = words, files, workspace

    @once
    def as_it_is(self) -> ProgramRun:
        """Record it with the reference's files. It must succeed, and call one of them."""
        progress.say("recording the program")
        run = self._run({}, math.inf)
        if run.failure:
            told = "".join(f"\n  {line}" for line in run.errors)
            raise UsageError(f"the program {run.failure} with the reference's files{':' if told else ''}{told}")
        if not run.manifest.calls:
            raise UsageError(nothing_recorded(run.manifest.skipped))
        if self._files.keys().isdisjoint(run.manifest.models):
            raise UsageError(
                f"the program calls {listing(run.manifest.models)}, and none of the reference's files. "
                "It must load the reference, and the candidate is swapped in"
            )
        return run

    def with_files(self, stand_ins: Mapping[str, Path]) -> ProgramRun:
        """Record it with other files in the place of some."""
        progress.check_deadline()
        return self._run(stand_ins, self._workspace.timeout + _MOST_SLOWDOWN * self.as_it_is().seconds)

    def _run(self, stand_ins: Mapping[str, Path], seconds: float) -> ProgramRun:
        folder, scratch = self._workspace.new_path(".recording"), self._workspace.new_path(".recorder")
        files = [
            {"name": name, "path": str(path.absolute()), "stand_in": str(stand_ins.get(name, ""))}
            for name, path in self._files.items()
        ]
        settings = {"folder": str(folder), "limit": DEFAULT_RECORDING_BYTES, "files": files}
        environment = os.environ | recording_variables(settings, scratch)
        manifest.begin(folder)
        self._workspace.rest()
        start = time.monotonic()
        with (scratch / "errors").open("w+", errors="replace") as errors:
            quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
            try:
                child = system.Child(self._words, env=environment, stderr=errors, **quiet)
            except OSError as error:
                raise cannot_start(self._words, error) from error
            child.deadline = start + seconds
            try:
                failure = _ending(child.wait())
            except TimeoutError:
                failure = f"does not end in {seconds:.0f} s"
            finally:
                child.stop()
            errors.seek(0)
            lines = [line.rstrip() for line in errors if line.strip()][-_SHOWN_LINES:]
        return ProgramRun(folder, manifest.finish(folder), time.monotonic() - start, failure, lines)


def _ending(code: int) -> str | None:
    if crash := system.Child.crash(code):
        return f"dies ({crash})"
    return f"exits with {code}" if code else None
