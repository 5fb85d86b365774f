"""Scores waves in a pool of processes. Each compiles the model once, however many tasks bring it."""

import multiprocessing
from pathlib import Path

import numpy as np

import tfkiln

if __name__ == "__main__":
    run = tfkiln.load(Path(__file__).parents[1] / "waves" / "model").compile()
    waves = np.sin(np.arange(64 * 50, dtype=np.float32)).reshape(64, 50, 1)

    with multiprocessing.get_context("spawn").Pool(2) as pool:
        scores = np.concatenate([outputs["probabilities"] for outputs in pool.map(run, np.split(waves, 8))])

    np.testing.assert_allclose(scores, run(waves)["probabilities"], atol=1e-5)
    print(f"The workers scored {len(scores)} waves as this process does.")
