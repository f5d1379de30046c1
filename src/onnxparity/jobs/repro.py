"""`--repro`: a folder for each finding, with a script that has been seen to fail."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from onnxparity import progress
from onnxparity.causes.located import Located, located
from onnxparity.diagnose.diagnosis import Diagnose
from onnxparity.errors import UsageError
from onnxparity.files import replacing
from onnxparity.findings import Finding, Written
from onnxparity.jobs.folders import files_of_reproductions, folder_of
from onnxparity.limits import MAX_REPRODUCTIONS
from onnxparity.shrink.pieces import of_pieces
from onnxparity.shrink.script import Reproduction, shows_the_fault
from onnxparity.shrink.whole import of_whole_sides, smallest_trial
from onnxparity.sides.serving.address import HEADERS_VARIABLE
from onnxparity.sides.serving.side import ServerSide
from onnxparity.sides.workspace import Workspace
from onnxparity.trial import Trial
from onnxparity.verdict.tolerance import Tolerance
from onnxparity.wording import count, listing, sentences


@dataclass
class Reproducer:
    trial: Trial
    judge: Diagnose
    tolerance: Tolerance | None
    workspace: Workspace
    seed: int | None
    """For random weights; None keeps the user's."""

    def write(self, findings: list[Finding], root: Path) -> Written:
        numbered = enumerate(findings[:MAX_REPRODUCTIONS], 1)
        made = {number: found for number, finding in numbered if (found := self._staged(located(finding)))}
        if not made and self.seed is not None:
            return Written("No reproduction was written: it takes the whole model, whose weights are not replaced.")
        if not made:
            return Written("No reproduction was written: no script could be made that shows it.")
        for path in files_of_reproductions(root):
            path.unlink(missing_ok=True)
        told = []
        for number, (staged, reproduction) in made.items():
            _copy(staged, folder := folder_of(number, root))
            which = f"finding {number}" if len(findings) > 1 else "it"
            told += [f"{folder / 'repro.py'} reproduces {which} ({_size_of(reproduction)}).", *reproduction.remarks]
        missing = [number for number in range(1, len(findings) + 1) if number not in made]
        return Written(sentences(*told, bool(missing) and f"There is none for finding {listing(missing)}."), str(root))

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
            yield from of_whole_sides(trial, finding, self.tolerance, self.workspace.timeout)


def _copy(staged: Path, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {folder}: {error.strerror}") from error
    for file in staged.iterdir():
        with replacing(folder / file.name) as partial:
            shutil.copyfile(file, partial)


def _size_of(reproduction: Reproduction) -> str:
    values = count(sum(value.size for value in reproduction.inputs.values()), "input value")
    nodes = [f"{role}.onnx: {count(len(each.graph.node), 'node')}" for role, each in reproduction.models.items()]
    return f"{', '.join(nodes)}; {values}" if nodes else f"{values}, on the sides themselves"
