"""Scores waves with Spark, started on this machine. Needs Java, and: pip install pyspark pandas pyarrow"""

import os
import sys
from pathlib import Path

import numpy as np
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import SparkSession
from pyspark.sql.types import ArrayType, FloatType

import tfkiln

run = tfkiln.load(Path(__file__).parents[1] / "waves" / "model").compile()
waves = np.sin(np.arange(64 * 50, dtype=np.float32)).reshape(64, 50, 1)


def make_scorer():
    return lambda batch: run(batch)["probabilities"]


os.environ |= {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
spark = SparkSession.builder.master("local[2]").config("spark.ui.enabled", False).getOrCreate()
score = predict_batch_udf(make_scorer, return_type=ArrayType(FloatType()), batch_size=16, input_tensor_shapes=[[50, 1]])
table = spark.createDataFrame(
    [(number, wave.ravel().tolist()) for number, wave in enumerate(waves)], "number int, wave array<float>"
)
rows = sorted(table.select("number", score("wave")).collect())
spark.stop()

np.testing.assert_allclose([scores for _, scores in rows], run(waves)["probabilities"], atol=1e-5)
print(f"The workers scored {len(rows)} waves as this process does.")
