"""`--repro`: a folder for each finding, with a script that has been seen to fail."""

import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from onnxparity import progress
from onnxparity.causes.diagnose import diagnose
from onnxparity.causes.explanation import Explanation
from onnxparity.errors import UsageError
from onnxparity.evidence.rounding.allowance import Tolerance
from onnxparity.files import replacing
from onnxparity.findings import Finding, Role, Written
from onnxparity.limits import MAX_REPRODUCTIONS
from onnxparity.repro.folders import files_of_reproductions, folder_of
from onnxparity.repro.pieces import of_pieces
from onnxparity.repro.script import Reproduction
from onnxparity.repro.whole import of_whole_sides, smallest_trial
from onnxparity.sides.trial import Trial
from onnxparity.sides.workspace import Workspace
from onnxparity.wording import count, listing, sentences


@dataclass
class Reproducer:
    trial: Trial
    tolerance: Tolerance | None
    workspace: Workspace
    seed: int | None
    """For random weights; None keeps the user's."""

    def write(self, faults: list[tuple[Explanation, Finding]], root: Path) -> Written:
        """Write a folder for each fault whose script was seen to fail."""
        numbered = enumerate(faults[:MAX_REPRODUCTIONS], 1)
        made = {number: found for number, fault in numbered if (found := self._staged(*fault))}
        if not made:
            return Written(NO_SCRIPT if self.seed is None else NO_RANDOM_WEIGHTS)
        for path in files_of_reproductions(root):
            path.unlink(missing_ok=True)
        told = []
        for number, (staged, reproduction) in made.items():
            _copy(staged, folder := folder_of(number, root))
            nodes = {role: len(model.graph.node) for role, model in reproduction.models.items()}
            values = sum(value.size for value in reproduction.inputs.values())
            told.append(reproduces(folder / "repro.py", number if len(faults) > 1 else None, nodes, values))
            told += reproduction.remarks
        missing = [number for number in range(1, len(faults) + 1) if number not in made]
        return Written(sentences(*told, not_reproduced(missing)), str(root))

    def _staged(self, explanation: Explanation, finding: Finding) -> tuple[Path, Reproduction] | None:
        for reproduction in self._attempts(explanation):
            reproduction.write(folder := self.workspace.new_path(""), finding)
            progress.say("running repro.py")
            if reproduction.shows_the_fault(folder):
                return folder, reproduction
        return None

    def _attempts(self, fault: Explanation) -> Iterator[Reproduction]:
        """Give ever larger reproductions: small graphs, then the whole sides on a small input, then on the user's."""
        yield from filter(None, [of_pieces(fault, self.seed)])
        if self.seed is not None:
            return

        def shows(trial: Trial) -> bool:
            failures = [bool(run.failure) for run in trial.runs]
            if failures != [bool(run.failure) for run in self.trial.runs] or all(failures):
                return False
            found = diagnose(trial, self.tolerance).explanations
            return any(each.cause == fault.cause and _module_of(each) == _module_of(fault) for each in found)

        can_shrink = not fault.other_batch and fault.cause != "invalid-model"
        for trial in dict.fromkeys([smallest_trial(self.trial, shows) if can_shrink else self.trial, self.trial]):
            yield from of_whole_sides(trial, fault, self.tolerance, self.workspace.timeout)


def _module_of(explanation: Explanation) -> str | None:
    return explanation.source.module if explanation.source else None


def _copy(staged: Path, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {folder}: {error.strerror}") from error
    for file in staged.iterdir():
        with replacing(folder / file.name) as partial:
            shutil.copyfile(file, partial)


# What the report says

NO_RANDOM_WEIGHTS = "No reproduction was written: it takes the whole model, whose weights are not replaced."
NO_SCRIPT = "No reproduction was written: no script could be made that shows it."


def reproduces(script: Path, finding: int | None, nodes: Mapping[Role, int], values: int) -> str:
    models = ", ".join(f"{role}.onnx: {count(number, 'node')}" for role, number in nodes.items())
    inputs = count(values, "input value")
    size = f"{models}; {inputs}" if nodes else f"{inputs}, on the sides themselves"
    return f"{script} reproduces {f'finding {finding}' if finding else 'it'} ({size})."


def not_reproduced(findings: list[int]) -> str:
    return f"There is none for finding {listing(findings)}." if findings else ""
