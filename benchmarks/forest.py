"""Compare a forest of 500 trees with its ONNX file on 100,000 rows, beside the time that both take to predict them.

Both are at their defaults: the forest predicts on one core, and the file ends in a ZipMap. The time to predict leaves
out starting Python and loading the models, and the comparison's has all that.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import joblib
import numpy as np
import onnxruntime
from measuring import command
from skl2onnx import to_onnx
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a folder for the files, in place of a temporary one")
    options = parser.parse_args()
    table, labels = make_classification(102_000, 20, n_informative=10, n_classes=3, random_state=0)
    table = table.astype(np.float32)
    forest, rows = RandomForestClassifier(500, random_state=0).fit(table[:2000], labels[:2000]), table[2000:]
    print(f"{sum(tree.tree_.node_count for tree in forest.estimators_):,} nodes")
    with tempfile.TemporaryDirectory() as name:
        folder = options.keep or Path(name)
        joblib.dump(forest, folder / "forest.joblib")
        (folder / "forest.onnx").write_bytes(to_onnx(forest, rows[:1]).SerializeToString())
        np.savez(folder / "rows.npz", X=rows)
        session, floors, costs = onnxruntime.InferenceSession(folder / "forest.onnx"), [], []
        for _ in range(options.rounds):
            start = time.perf_counter()
            forest.predict(rows), forest.predict_proba(rows), session.run(None, {"X": rows})
            floors.append(time.perf_counter() - start)
            arguments = "forest.joblib", "forest.onnx", "--inputs", "rows.npz", "--trust", "--json", "report.json"
            costs.append(command(folder, "onnxparity", "compare", *arguments).seconds)
            verdict = json.loads((folder / "report.json").read_text())["verdict"]
            print(f"predicting: {floors[-1]:.1f} s; comparing: {costs[-1]:.1f} s, {verdict}", flush=True)
    print(f"{statistics.median(costs) / statistics.median(floors):.1f} times the time to predict")


if __name__ == "__main__":
    main()
