"""`--repro`: a folder for each finding, with a script that has been seen to fail."""

import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from onnxparity import progress
from onnxparity.diagnose.diagnosis import Diagnose
from onnxparity.diagnose.tolerance import Tolerance
from onnxparity.errors import UsageError
from onnxparity.explain.located import Located, located
from onnxparity.files import check_distinct, check_writable, replacing
from onnxparity.findings import Finding, Written
from onnxparity.limits import MAX_REPRODUCTIONS
from onnxparity.shrink.pieces import of_pieces
from onnxparity.shrink.script import Reproduction, shows_the_fault
from onnxparity.shrink.whole import of_whole_sides, smallest_trial
from onnxparity.sides.serving.address import HEADERS_VARIABLE
from onnxparity.sides.serving.side import ServerSide
from onnxparity.sides.workspace import Workspace
from onnxparity.trial.trial import Trial
from onnxparity.wording import count, listing

_FILES = ("repro.py", "report.md", "inputs.npz", "expected.npz", "reference.onnx", "candidate.onnx")
_MARK = b'"""Made by onnxparity;'


def check_folder(folder: Path, inputs: list[Path], outputs: Iterable[Path | None]) -> None:
    """Only an earlier reproduction is ever replaced."""
    if folder.is_file() or not folder.parent.is_dir():
        raise UsageError(
            f"cannot write {folder}: " + ("it is a file" if folder.is_file() else f"there is no folder {folder.parent}")
        )
    check_distinct(*outputs, *(place / name for place in _places(folder) for name in _FILES))
    for place in _places(folder):
        taken = [place / name for name in _FILES if (place / name).exists()]
        if taken and not (taken[0].name == "repro.py" and taken[0].read_bytes().startswith(_MARK)):
            raise UsageError(f"will not overwrite {taken[0]}: give --repro a folder of its own")
        for path in taken:
            check_writable(path, inputs)


def _places(folder: Path) -> list[Path]:
    return [folder, *(folder / f"finding-{number}" for number in range(2, MAX_REPRODUCTIONS + 1))]


@dataclass
class Reproducer:
    trial: Trial
    judge: Diagnose
    budget: Tolerance | None
    workspace: Workspace
    seed: int | None
    """For random weights; None keeps the user's."""

    def write(self, findings: list[Finding], folder: Path) -> Written:
        made = [self._staged(located(finding)) for finding in findings[:MAX_REPRODUCTIONS]]
        if not any(made):
            reason = (
                "it shows only in the whole model, whose weights --random-weights does not replace"
                if self.seed is not None
                else "no script could be made that shows it"
            )
            return Written(f"No reproduction was written: {reason}.")
        for place in _places(folder):
            for name in _FILES:
                (place / name).unlink(missing_ok=True)
        sentences = []
        for place, (number, (staged, reproduction)) in zip(
            _places(folder), ((number, each) for number, each in enumerate(made, 1) if each), strict=False
        ):
            try:
                place.mkdir(exist_ok=True)
            except OSError as error:
                raise UsageError(f"cannot write {place}: {error.strerror}") from error
            for file in staged.iterdir():
                with replacing(place / file.name) as partial:
                    shutil.copyfile(file, partial)
            nodes = ", ".join(
                f"{role}.onnx: {count(len(each.graph.node), 'node')}" for role, each in reproduction.models.items()
            )
            values = count(sum(value.size for value in reproduction.inputs.values()), "input value")
            size = f"{nodes}; {values}" if reproduction.models else f"{values}, on the sides themselves"
            which = f"finding {number}" if len(findings) > 1 else "it"
            sentences += [f"{place / 'repro.py'} reproduces {which} ({size}).", *reproduction.remarks]
        if missing := [number for number in range(1, len(findings) + 1) if not any(made[number - 1 : number])]:
            sentences.append(f"There is none for finding {listing(missing)}.")
        return Written(" ".join(sentences), str(folder))

    def _staged(self, finding: Located) -> tuple[Path, Reproduction] | None:
        servers = [run.side for run in self.trial.runs if isinstance(run.side, ServerSide)]
        headers = "\n".join(f"{name}: {value}" for side in servers for name, value in side.address.headers.items())
        for reproduction in self._attempts(finding):
            folder = self.workspace.new_path("")
            reproduction.write(folder, finding)
            progress.say("running repro.py")
            if shows_the_fault(folder, {HEADERS_VARIABLE: headers}):
                return folder, reproduction
        return None

    def _attempts(self, finding: Located) -> Iterator[Reproduction]:
        yield from filter(None, [of_pieces(finding, self.seed)])
        if self.seed is not None:
            return

        def shows(trial: Trial) -> bool:
            failures = [bool(run.failure) for run in trial.runs]
            if failures != [bool(run.failure) for run in self.trial.runs] or all(failures):
                return False
            return any(
                (each.cause, each.module) == (finding.cause, finding.module) for each in self.judge(trial).findings
            )

        can_shrink = not finding.other_batch and finding.cause != "invalid-model"
        for trial in dict.fromkeys([smallest_trial(self.trial, shows) if can_shrink else self.trial, self.trial]):
            yield from of_whole_sides(trial, finding, self.budget, self.workspace.timeout)
