"""The published models against themselves: optimizations on against off, on OpenVINO, and under `check`."""

import argparse
import time

import numpy as np
from published import MODELS

import onnxparity


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    print("| model | optimizations on against off | OpenVINO | `check` | batch checked |\n|---|---|---|---|---|")
    for name in parser.parse_args().models:
        path, inputs = MODELS[name].path(), MODELS[name].inputs(np.random.default_rng(0))
        cells = []
        for job, sides in (
            (onnxparity.compare, (f"{path}@ort:opt=none", path)),
            (onnxparity.compare, (path, f"{path}@openvino")),
            (onnxparity.check, (path,)),
        ):
            start = time.perf_counter()
            result = job(*sides, inputs)
            cells.append(
                f"{result.verdict}, {time.perf_counter() - start:.0f} s" + ("" if result.ok else f"\n{result}\n")
            )
        print(f"| {name} | {' | '.join(cells)} | {'batch independence' in result.coverage.checks} |", flush=True)


if __name__ == "__main__":
    main()
