import numpy as np


def load_data():
    for step in range(4):
        yield {"image": np.linspace(-step, 1, 768, dtype=np.float32).reshape(1, 3, 16, 16)}
