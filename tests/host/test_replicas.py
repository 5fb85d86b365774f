"""TensorFlow runs replicated graphs only on TPUs, so the expected values here come from NumPy."""

import numpy as np
import pytest
import tensorflow as tf
from support.harness import agrees, assert_close, normal
from tensorflow.compiler.tf2xla.ops import gen_xla_ops as xla

import tfkiln

v1, raw = tf.compat.v1, tf.raw_ops
SHARDS = normal(4, 2, 4)


def replicated(tmp_path, replica):
    """What each of four replicas gives, stacked."""
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, SHARDS.shape, "x")
        tf.stack([outputs[0] for outputs in v1.tpu.replicate(replica, [[shard] for shard in tf.unstack(x)])], name="y")
    (tmp_path / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    return tfkiln.load(tmp_path / "graph.pb", inputs=["x:0"], outputs=["y:0"]).compile("reference")({"x:0": SHARDS})[
        "y:0"
    ]


def total(x):
    return raw.CrossReplicaSum(input=x, group_assignment=[[0, 1, 2, 3]])


def test_sums_within_groups(tmp_path):
    got = replicated(tmp_path, lambda x: raw.CrossReplicaSum(input=x, group_assignment=[[0, 3], [2, 1]]) * x)
    assert_close(got, (SHARDS + SHARDS[::-1]) * SHARDS)


def test_mean_and_replica_ids(tmp_path):
    def replica(x):
        return xla.xla_all_reduce(x, [[0, 1, 2, 3]], "Mean", "CrossReplica") + tf.cast(xla.xla_replica_id(), x.dtype)

    assert_close(replicated(tmp_path, replica), SHARDS.mean(0) + np.arange(4, dtype=np.float32)[:, None, None])


def test_all_to_all(tmp_path):
    layout = {"group_assignment": [[0, 1, 2, 3]], "concat_dimension": 0, "split_dimension": 1, "split_count": 4}
    assert_close(replicated(tmp_path, lambda x: raw.AllToAll(input=x, **layout)), SHARDS.reshape(8, 4).T[..., None])


def test_permute(tmp_path):
    got = replicated(tmp_path, lambda x: raw.CollectivePermute(input=x, source_target_pairs=[[0, 1], [3, 0]]))
    assert_close(got, np.stack([SHARDS[3], SHARDS[0], 0 * SHARDS[0], 0 * SHARDS[0]]))


def test_a_sum_inside_a_call_a_branch_and_a_loop(tmp_path):
    @tf.function(autograph=False)
    def step(i, x):
        return i + 1, tf.cond(i > 0, lambda: x + total(x) / 4, lambda: x * 2)

    wanted = SHARDS * 2
    for _ in range(2):
        wanted = wanted + wanted.mean(0)
    assert_close(replicated(tmp_path, lambda x: tf.while_loop(lambda i, _: i < 3, step, [0, x])[1]), wanted)


def test_a_sum_inside_a_replicate_op(tmp_path):
    (tmp_path / "model.mlir").write_text("""
    func.func @main(%a: tensor<2xf32>, %b: tensor<2xf32>) -> (tensor<2xf32>, tensor<2xf32>) {
      %0:2 = tf_device.replicate([%a, %b] as %x: tensor<2xf32>) {n = 2 : i32} {
        %1 = "tf_device.launch"() ({
          %groups = "tf.Const"() {value = dense<[[0, 1]]> : tensor<1x2xi32>} : () -> tensor<1x2xi32>
          %2 = "tf.CrossReplicaSum"(%x, %groups) : (tensor<2xf32>, tensor<1x2xi32>) -> tensor<2xf32>
          %3 = "tf.Mul"(%2, %x) : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
          tf_device.return %3 : tensor<2xf32>
        }) {device = "TPU_REPLICATED_CORE_0"} : () -> tensor<2xf32>
        tf_device.return %1 : tensor<2xf32>
      }
      func.return %0#0, %0#1 : tensor<2xf32>, tensor<2xf32>
    }""")
    run = tfkiln.load(tmp_path / "model.mlir").compile("reference")
    results = run(dict(zip(run.default.inputs, ([1.0, 2.0], [3.0, 4.0]), strict=True)))
    assert [result.tolist() for result in results.values()] == [[4, 12], [12, 24]]


def test_partitioned_tensors(tmp_path):
    def shuffle(x):
        parts = raw.TPUPartitionedOutputV2(inputs=x, num_splits=4, partition_dims=[2, 2])
        return raw.TPUPartitionedInputV2(inputs=parts[::-1], partition_dims=[2, 2])

    assert_close(replicated(tmp_path, shuffle), np.roll(SHARDS, (1, 2), (1, 2)))


def test_embedding_ops_are_refused_by_name(tmp_path):
    node = 'node { name: "y" op: "RecvTPUEmbeddingActivations" attr { key: "num_outputs" value { i: 1 } } %s }'
    (tmp_path / "graph.pbtxt").write_text(node % 'attr { key: "config" value { s: "" } }')
    with pytest.raises(tfkiln.Error, match="RecvTPUEmbeddingActivations needs a TPU's embedding hardware"):
        tfkiln.load(tmp_path / "graph.pbtxt", outputs=["y:0"]).compile("reference")


def test_a_batching_call_is_a_plain_call(on_host):
    agrees(tf.nondifferentiable_batch_function(1, 8, 1)(lambda x: tf.tanh(x) * 2), SHARDS, shapes=["open"])


def test_a_sum_of_one_value_over_replicas_is_not_hoisted():
    text = """
    func.func @main(%x: tensor<2xf32>, %groups: tensor<1x2xi32>) -> (tensor<2xf32>, tensor<2xf32>) {
      %0:2 = tf_device.replicate {n = 2 : i32} {
        %1 = "tf.XlaAllReduce"(%x, %groups) {mode = "CrossReplica", reduce_op = "Add"}
          : (tensor<2xf32>, tensor<1x2xi32>) -> tensor<2xf32>
        tf_device.return %1 : tensor<2xf32>
      }
      func.return %0#0, %0#1 : tensor<2xf32>, tensor<2xf32>
    }"""
    assert tfkiln.opt(text, ["-tf-replicate-invariant-op-hoisting"]) == tfkiln.opt(text, [])
