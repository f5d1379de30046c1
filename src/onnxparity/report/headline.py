"""The one line that answers "whether"."""

from decimal import Decimal

from onnxparity.findings import Gap, Verdict
from onnxparity.policy import FLOAT_CEILING


def headline(verdict: Verdict, outputs: list[Gap]) -> str:
    if verdict == "identical" or not outputs:
        return "the same bits on every input tried"
    if ruined := [gap for gap in outputs if gap.is_ruined]:
        worst = max(ruined, key=lambda gap: gap.error_to_spread or 0)
        is_in_part = worst.error_to_spread is not None and worst.error_to_spread <= FLOAT_CEILING
        deed = "erases part of" if is_in_part else "ruins"
        return f'rounding {deed} output "{worst.name}", which is {share_of_spread(worst)}'
    if verdict == "equivalent":
        if noisy := [gap for gap in outputs if gap.basis == "noisy reference"]:
            return f'every region agrees; output "{noisy[0].name}" is no evidence, as rounding swamps the reference'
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
        cause = worst.basis if worst.basis in ("clipping", "saturation") else "rounding"
        return f"{subject} is off by up to {worst.max_error:.2g}, which {cause} explains"
    if worst.agrees or worst.allowance is None:
        return f"{subject} is off by up to {worst.max_error:.2g}"
    return f"{subject} is off by up to {worst.max_error:.2g}; rounding explains {worst.allowance:.2g}"


def share_of_spread(gap: Gap) -> str:
    if gap.error_to_spread is None:
        return "not zero, as the reference's is"
    return f"off by {Decimal(f'{100 * gap.error_to_spread:.2g}'):,f}% of its spread"
