"""The two files compute different functions here, whichever runtime runs them."""

from onnxparity.causes.finding import changes_in, finding_in, restore
from onnxparity.findings import Finding
from onnxparity.localize.region import Region


def explain(region: Region) -> Finding | None:
    engine = region.base.engine
    # On one runtime, the base's nodes must give the base's value and the subject's must not.
    if not region.admits(region.base.result()) or region.admits(region.subject.result(engine)):
        return None
    if region.base.graph.nodes == region.subject.graph.nodes:
        return None
    summary = changes_in(region) or "The two files compute different functions here."
    return finding_in(region, "graph-rewrite", summary, restore(region))
