"""The one line that answers "whether"."""

from onnxparity.findings import Gap, Verdict


def headline(verdict: Verdict, outputs: list[Gap]) -> str:
    if verdict == "identical" or not outputs:
        return "the same bits on every input tried"
    if verdict == "equivalent":
        # Outputs that a harmless tie changed are told of in a note.
        rounded = [gap for gap in outputs if gap.agrees and gap.max_error]
        if not rounded and not all(gap.agrees for gap in outputs):
            return "the outputs differ only as the note says"
        outputs = rounded or outputs
    worst = max(outputs, key=lambda gap: (not gap.agrees, gap.mismatch is not None, gap.max_error or 0))
    subject = f'output "{worst.name}"'
    if worst.mismatch:
        return f"{subject} {worst.mismatch}"
    if not worst.max_error:
        return (
            f"{subject} differs in {worst.differing:,} of {worst.size:,} values"
            if worst.differing
            else "equal, but for their types"
        )
    if verdict == "equivalent":
        return f"{subject} is off by up to {worst.max_error:.2g}, which rounding explains"
    if worst.agrees or worst.allowance is None:
        return f"{subject} is off by up to {worst.max_error:.2g}"
    return f"{subject} is off by up to {worst.max_error:.2g}; rounding explains {worst.allowance:.2g}"
