"""How different two waveforms sound, though one may run faster than the other."""

import numpy as np

from onnxparity.tensors.values import Array, precise

# A model does not declare its sampling rate. These are the usual settings of speech synthesis.
_RATE, _WINDOW, _HOP, _BANDS = 22050, 1024, 256, 80
_FLOOR = 1e-8
"""Of the reference's loudest band: 80 dB below it. Quieter bands are silence, whose level means nothing."""


def sounds_like_speech(array: Array) -> bool:
    """Say whether an array is one waveform: it swings about zero within full scale, and neighbours are alike."""
    values = precise(array).ravel()
    is_waveform = values.size == array.shape[-1] and -1 <= values.min() < 0 < values.max() <= 1
    # Embeddings and scores correlate by about 0 with their neighbours, and speech by over 0.8.
    return bool(is_waveform and values[1:] @ values[:-1] > 0.5 * (values @ values))


def spectral_distance(expected: Array, actual: Array) -> float:
    """Give the mean absolute difference of the log-mel spectra in dB, after dynamic time warping."""
    from scipy.spatial.distance import cdist

    ours, theirs = _mel_spectrum(expected), _mel_spectrum(actual)
    floor = max(_FLOOR * ours.max(), np.finfo(float).tiny)
    ours, theirs = (10 * np.log10(np.maximum(each, floor)) for each in (ours, theirs))
    # Each frame of the longer is paired with one of the shorter, in order, from the first to the last.
    longer, shorter = sorted((ours, theirs), key=len, reverse=True)
    best = np.where(np.arange(len(shorter)) == 0, 0, np.inf)
    for index, frame in enumerate(longer):
        if index:
            before = np.pad(best, (2, 0), constant_values=np.inf)
            best = np.minimum.reduce([before[2:], before[1:-1], before[:-2]])
        best = best + cdist(frame[None], shorter, "cityblock")[0]
    return float(best[-1] / longer.size)


def _mel_spectrum(waveform: Array) -> Array:
    """Give the power in each mel band of each frame."""
    from scipy.signal import spectrogram

    padded = np.pad(waveform, (0, max(_WINDOW - len(waveform), 0)))
    frequencies, _, power = spectrogram(padded, _RATE, "hann", _WINDOW, _WINDOW - _HOP, detrend=False)
    mels = np.log1p(frequencies / 700)
    centres, width = np.linspace(0, mels[-1], _BANDS + 2, retstep=True)
    return power.T @ np.maximum(0, 1 - np.abs(mels[:, None] - centres[1:-1]) / width)
