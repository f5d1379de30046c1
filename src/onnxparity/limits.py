"""The limits that users can meet. Past one, they get a refusal or a note that names it."""

DEFAULT_TIMEOUT = 60.0
"""Seconds for one run of one side."""
DEFAULT_DIAGNOSIS_TIME = 240.0
"""Seconds for explaining one failure and verifying its fix."""
DEFAULT_MEMORY = 1 << 30
"""Bytes of memory beyond a plain run of both sides."""
BUILD_TIMEOUT = 900.0
"""Seconds for the function that builds a module, which may download weights."""
MAX_GENERATED_BYTES = 1 << 30
MAX_HELD_BYTES = 1 << 30
"""Of samples, that `--fix` and `optimize` verify their model on."""
MAX_EXPORTED_BYTES = 1 << 29
"""Of weights, in a module that is exported again to test a fix."""
MAX_REPLY_BYTES = 1 << 30
MAX_CONCURRENT_REQUESTS = 8
MAX_SUBGRAPH_DEPTH = 16
MAX_INLINED_NODES = 200_000
MAX_INLINED_BYTES = 1 << 30
"""What a model's local functions may expand to."""
MAX_PASSES = 64
"""Of a loop, that are looked into."""
MAX_SUSPECTS = 24
"""Regions that differ, before a comparison stops."""
MAX_GROUPS = 32
"""Of a sweep's failures."""
MAX_REPRODUCTIONS = 8
"""Findings that `--repro` writes a folder for."""
MAX_SHRINK_SECONDS = 20.0
"""For one reproduction. It matters where every try crashes a runtime."""
MAX_PREPROCESSING_RUNS = 400
MAX_PREPROCESSING_SECONDS = 15.0
"""For each kind of search for another preprocessing: from the picture, and from the array."""
MAX_REPAIRS = 6
"""Rounds of repairing a model and comparing it again, as fresh inputs may show further faults."""

NO_SPINNING = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_THREAD_TIMEOUT": "4"}
"""The processes take turns, and idle threads that spin take the cores from the others."""
MAX_STARTS = 4
"""Of the given samples, that the search varies and decoding starts from."""
AUDITED_SAMPLES = {True: 2, False: 4}
"""Of a float16 or quantized pair, by whether it is proved. Any other sample is audited only if its error stands out."""
COSTLY_BYTES = 1 << 22
"""Of weights, from which on a model is worth a shortcut. A smaller one is quick to measure and to search."""
MAX_VARIED_ROWS = 2
"""Of a batch, that the search varies for a costly pair that is proved."""
MAX_PEERS = 8
"""Of the given samples, on which the cost of a wrong kernel is confirmed."""
MAX_AUDITED_STEPS = 32
"""Of a decoding with `--feedback`. A later step is audited only if its error stands out, or it is the last."""
MAX_MEASURING_SECONDS = 30.0
"""For running the samples after the one that failed, to find the largest error."""
MAX_SURVEYED = 16
"""Of the given samples, on which a diagnosis measures the ranges of a quantized model's values."""
MAX_VERIFIED_BYTES = 1 << 26
"""Of samples, that a finding's fix is verified on."""
MAX_SPEECH_BYTES = 1 << 28
MAX_TABLE_BYTES = 1 << 30
"""Of a CSV or Parquet file, which is read whole."""
DEFAULT_RECORDING_BYTES = 1 << 30
"""That one process writes to a recording, before it keeps only a share of its calls."""
MAX_MANIFEST_BYTES = 1 << 28
"""Of a recording's manifest, which is read whole."""
