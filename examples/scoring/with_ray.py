"""Scores waves with Ray Data, on a cluster that it starts on this machine. Needs: pip install 'ray[data]'"""

import os
from pathlib import Path

import numpy as np
import ray

import tfkiln

run = tfkiln.load(Path(__file__).parents[1] / "waves" / "model").compile()
waves = np.sin(np.arange(64 * 50, dtype=np.float32)).reshape(64, 50, 1)


def score(batch):
    return {"number": batch["number"], **run(batch["wave"])}


os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
ray.init("local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
dataset = ray.data.from_items(
    [{"number": number, "wave": wave} for number, wave in enumerate(waves)], override_num_blocks=4
)
rows = sorted(dataset.map_batches(score, batch_size=16).take_all(), key=lambda row: row["number"])
ray.shutdown()

np.testing.assert_allclose([row["probabilities"] for row in rows], run(waves)["probabilities"], atol=1e-5)
print(f"The workers scored {len(rows)} waves as this process does.")
