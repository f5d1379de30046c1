"""The findings for the regions at fault between two ONNX graphs, each with what would cure it."""

from collections import Counter

from onnxparity import progress
from onnxparity.causes import tie
from onnxparity.causes.causes import explain
from onnxparity.causes.finding import picture_of, restore, role_to_repair
from onnxparity.causes.located import Located, Site, located
from onnxparity.diagnose.diagnosis import Diagnose
from onnxparity.diagnose.inner import first_finding_inside
from onnxparity.findings import Finding, Fix, Role
from onnxparity.localize.alignment import Alignment
from onnxparity.localize.faults import Fault
from onnxparity.localize.flips import Flip, region_behind
from onnxparity.localize.region import Region
from onnxparity.localize.replay import Replayer
from onnxparity.noise.declared import precision_rank
from onnxparity.repair.cures import Cure, GraphCure
from onnxparity.repair.edits import retuned, splice
from onnxparity.trial import Trial
from onnxparity.wording import count

_CURED_BY_SPLICING = ("graph-rewrite", "weights-differ", "training-mode", "precision")


def findings_between_graphs(faults: list[Fault], links: Alignment, trial: Trial, diagnose: Diagnose) -> list[Finding]:
    return _without_repeats([_explain(fault, links, trial, diagnose) for fault in faults])


def _explain(fault: Fault, links: Alignment, trial: Trial, diagnose: Diagnose) -> Located:
    region = fault.region
    progress.say("finding the cause")
    finding = located(explain(region))
    if finding.cause != "tie":
        reference, candidate = ((part, part.engine.unoptimized()) for part in region.by_role)
        if inner := first_finding_inside(reference, candidate, trial, diagnose):
            finding, cures = located(inner), finding.cures
            finding.cures = cures  # an edit to the body's graph would not fit the whole
    readers = {node for other in fault.regions[1:] for node in other.subject.graph.nodes[-1:]}
    if others := readers.difference(region.subject.graph.nodes):
        finding.details.append(f"The same change also reaches {count(len(others), 'other node')}.")
    finding.cures = finding.cures or _splices(fault, finding, links)
    return finding


def _splices(fault: Fault, finding: Finding, links: Alignment) -> list[Cure]:
    if finding.cause not in (*_CURED_BY_SPLICING, "tie") or not _files_differ(fault.region, finding):
        return []
    role = _to_repair(fault, finding)
    edits = [splice(region, links, role) for region in fault.regions]
    if None not in edits:
        if finding.cause == "tie":
            finding.fix = Fix(f"{restore(fault.region)}, which rounds the same way")
        return [GraphCure(role, edit) for edit in edits if edit]
    if role == "candidate" and (setting := retuned(fault.region)):
        finding.fix = Fix(setting[0])
        return [GraphCure(role, setting[1])]
    return []


def finding_of_flip(flip: Flip, replayer: Replayer) -> Finding:
    finding = tie.of_flip(flip, replayer)
    if region := region_behind(flip, replayer):
        finding.site, finding.picture = Site.in_region(region), picture_of(region, finding)
        if edit := splice(region, replayer.links, "candidate") if region.changes else None:
            finding.fix, finding.cures = (
                Fix(f"{restore(region)}, which rounds the same way"),
                [GraphCure("candidate", edit)],
            )
    return finding


def _files_differ(region: Region, finding: Finding) -> bool:
    """Whether an edit could cure it. If not, the cure is a runtime's setting, or there is none."""
    ours, theirs = region.by_role
    is_retyped = precision_rank(ours.graph) != precision_rank(theirs.graph)
    return bool(region.changes) or is_retyped or finding.cause == "graph-rewrite"


def _to_repair(fault: Fault, finding: Finding) -> Role:
    is_too_narrow = finding.cause == "precision" and finding.at_fault == "reference"
    return "reference" if is_too_narrow else role_to_repair(fault.region)


def _without_repeats(findings: list[Located]) -> list[Finding]:
    """A runtime's setting is one fault, however many nodes it spoils. Its findings say the same, with no node in it."""
    repeats = Counter(finding.summary for finding in findings if finding.cause in ("precision", "training-mode"))
    kept: dict[object, Located] = {}
    for index, finding in enumerate(findings):
        key = finding.summary if finding.summary in repeats else index
        if kept.setdefault(key, finding) is not finding:
            kept[key].cures += finding.cures
        elif repeats[finding.summary] > 1:
            finding.details.append(f"The same holds for {count(repeats[finding.summary] - 1, 'later region')}.")
    return list(kept.values())
