"""Both sides' speech as WAV files to listen to."""

from pathlib import Path

import numpy as np

from onnxparity.evidence.metrics.measuring import main_output
from onnxparity.files import replacing
from onnxparity.findings import ROLES, Written
from onnxparity.sides.trial import Trial
from onnxparity.tensors.values import flatten


def sound_files(folder: Path) -> list[Path]:
    return [folder / f"{role}.wav" for role in ROLES]


def write_sound(trial: Trial | None, folder: Path, rate: int) -> Written:
    """Write each side's first waveform."""
    from scipy.io import wavfile

    answers = [] if trial is None or trial.has_failed() else [flatten(run.outputs) for run in trial.runs]
    if not (answers and (name := main_output("audio", answers[0]))):
        return Written(NO_SOUND)
    folder.mkdir(exist_ok=True)
    for path, outputs in zip(sound_files(folder), answers, strict=True):
        waveform = outputs[name].reshape(-1, outputs[name].shape[-1])[0].astype(np.float32)
        with replacing(path) as partial:
            # In 16 bits, which every player takes.
            wavfile.write(partial, rate, (np.nan_to_num(waveform).clip(-1, 1) * 32767).astype(np.int16))
    return Written(sound_written(sound_files(folder), rate), str(folder))


# What the report says

NO_SOUND = "Wrote no sound: a side gave no waveform."


def sound_written(files: list[Path], rate: int) -> str:
    return f"Wrote {files[0]} and {files[1]}, at {rate:,} Hz. If their pitch is wrong, set --sample-rate."
