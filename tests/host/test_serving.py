"""Whole serving graphs, built as people build them: records in, labels out."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support.harness import normal
from support.serving import example, feature, serves_alike, texts
from support.sessions import quick_on_reference  # noqa: F401

v1, columns = tf.compat.v1, tf.feature_column
pytestmark = pytest.mark.usefixtures("quick_on_reference")

RECORDS = texts(
    example(age=[31.0], city=["oslo"], tags=["a", "c", "zz"], weights=[0.5, 2.0, 1.0], item=[3], seen=[1, 2, 9]),
    example(age=[70.0], city=["nowhere"], item=[900]),
    example(city=["rome"], tags=["b"], weights=[3.0], seen=[4]),
)
FEEDS = [{"records": RECORDS}, {"records": RECORDS[1:2]}, {"records": texts(example())}]


def feature_columns(folder, spare_buckets):
    (folder / "cities.txt").write_text("oslo\nrome\nlima\n")
    (folder / "items.txt").write_text("3\n17\n")
    age = columns.numeric_column("age", default_value=18.0, normalizer_fn=lambda x: x / 10)
    decade = columns.bucketized_column(age, [2.0, 4.0, 6.0])
    city = columns.categorical_column_with_vocabulary_file(
        "city", str(folder / "cities.txt"), num_oov_buckets=spare_buckets
    )
    item = columns.categorical_column_with_vocabulary_file("item", str(folder / "items.txt"), dtype=tf.int64)
    tags = columns.categorical_column_with_vocabulary_list("tags", ["a", "b", "c"], default_value=0)
    weighted = columns.weighted_categorical_column(tags, "weights")
    seen = columns.categorical_column_with_identity("seen", 5, default_value=0)
    hashed = columns.categorical_column_with_hash_bucket("seen", 7, tf.int64)
    crossed = columns.crossed_column([decade, "city", seen], 13)
    deep = [
        age,
        *map(columns.indicator_column, (city, weighted, crossed)),
        columns.embedding_column(weighted, 3, combiner="sqrtn", max_norm=0.5),
        columns.embedding_column(item, 2, combiner="sum"),
        columns.embedding_column(hashed, 2),
    ]
    return [decade, city, item, weighted, seen, crossed], deep


def save_session(folder, inputs, outputs):
    with v1.Session() as session:
        for variable in v1.global_variables():
            variable.load(normal(*variable.shape), session)
        builder = v1.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(
            session,
            ["serve"],
            {"serving_default": v1.saved_model.predict_signature_def(inputs, outputs)},
            v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS),
            main_op=v1.tables_initializer(),
        )
        builder.save()


def test_wide_and_deep_as_an_estimator_exports_it(tmp_path):
    with tf.Graph().as_default(), v1.variable_scope("net", partitioner=v1.fixed_size_partitioner(2)):
        wide, deep = feature_columns(tmp_path, 2)
        deep += v1.feature_column.shared_embedding_columns(wide[1:2], 2)
        records = v1.placeholder(tf.string, [None])
        features = v1.parse_example(records, v1.feature_column.make_parse_example_spec(wide + deep))
        hidden = v1.feature_column.input_layer(features, deep)
        logits = v1.feature_column.linear_model(features, wide, 3) + hidden @ normal(hidden.shape[1], 3)
        scores, best = tf.math.top_k(tf.nn.softmax(logits), 2)
        names = tf.lookup.StaticHashTable(
            tf.lookup.TextFileInitializer(str(tmp_path / "cities.txt"), tf.int64, -1, tf.string, -2), "?"
        )
        outputs = {"scores": scores, "classes": names.lookup(tf.cast(best, tf.int64))}
        save_session(tmp_path / "model", {"records": records}, outputs)
    serves_alike(tmp_path / "model", *FEEDS)


def save_function(folder, function, *tracked, name="records"):
    module = tf.Module()
    module.tracked = tracked
    tf.saved_model.save(module, folder, tf.function(function, input_signature=[tf.TensorSpec([None], tf.string, name)]))


def test_feature_columns_in_keras(tmp_path):
    _, deep = feature_columns(tmp_path, 0)  # With spare buckets, Keras does not save the file as an asset.
    history = columns.embedding_column(columns.sequence_categorical_column_with_hash_bucket("tags", 5), 2)
    layers = tf_keras.layers.DenseFeatures(deep), tf_keras.experimental.SequenceFeatures([history])

    def serve(records):
        features = tf.io.parse_example(records, columns.make_parse_example_spec(deep))
        steps, lengths = layers[1](features)
        return {"dense": layers[0](features), "steps": steps, "lengths": lengths}

    serve(tf.constant(RECORDS))
    save_function(tmp_path / "model", serve, *layers)
    serves_alike(tmp_path / "model", *FEEDS)


def test_ragged_and_sparse_features(tmp_path):
    lookup = tf_keras.layers.StringLookup(vocabulary=["a", "b", "c"])
    counts = tf_keras.layers.CategoryEncoding(10, "count", sparse=True)
    embeddings = tf.Variable(normal(10, 3))
    partitions = [tf.io.RaggedFeature.UniformRowLength(1)]
    spec = {
        "tags": tf.io.RaggedFeature(tf.string, row_splits_dtype=tf.int64),
        "nested": tf.io.RaggedFeature(tf.float32, "weights", partitions, tf.int64),
        "seen": tf.io.VarLenFeature(tf.int64),
        "age": tf.io.FixedLenSequenceFeature([], tf.float32, allow_missing=True),
    }

    def serve(records):
        found = tf.io.parse_example(records, spec)
        ids = lookup(found["tags"])
        embedded = tf.nn.embedding_lookup(embeddings, ids)
        both = tf.concat([ids, tf.RaggedTensor.from_sparse(found["seen"])], 1)
        return {
            "pooled": tf.reduce_sum(embedded * found["nested"], 1),
            "largest": tf.reduce_max(embedded, 1),
            "last": both[:, -2:].to_tensor(-1, shape=[None, 2]),
            "kept": tf.ragged.boolean_mask(both, both > 1).row_lengths(),
            "bag": tf.nn.safe_embedding_lookup_sparse(embeddings, found["seen"], default_id=0),
            "product": tf.sparse.sparse_dense_matmul(counts(found["seen"]), embeddings),
            "joined": tf.strings.reduce_join(found["tags"], 1, separator="+"),
            "sorted": tf.map_fn(tf.sort, both, fn_output_signature=tf.RaggedTensorSpec([None], tf.int64)).to_tensor(),
            "age": found["age"],
        }

    save_function(tmp_path, serve, lookup, embeddings)
    serves_alike(tmp_path, *FEEDS)


def test_sessions_of_events(tmp_path):
    def session(user, *steps):
        lists = {"clicks": {"feature": [feature(step) for step in steps]}} if steps else {}
        context = {"feature": {"user": feature([user])}}
        return tf.train.SequenceExample(context=context, feature_lists={"feature_list": lists}).SerializeToString()

    embedding, recurrent = tf_keras.layers.Embedding(9, 3), tf_keras.layers.LSTM(2)

    def serve(records):
        context, lists, _ = tf.io.parse_sequence_example(
            records, {"user": tf.io.FixedLenFeature([], tf.string)}, {"clicks": tf.io.RaggedFeature(tf.int64)}
        )
        state = recurrent(tf.reduce_sum(embedding(lists["clicks"]), 2))
        return {"user": tf.strings.upper(context["user"]), "state": state}

    records = texts(session("ann", [1, 2], [3]), session("bo"), session("cy", [4], [5, 6, 7], [8]))
    serve(tf.constant(records))
    save_function(tmp_path, serve, embedding, recurrent)
    serves_alike(tmp_path, {"records": records}, {"records": records[:1]})


def test_images_are_decoded_and_labelled(tmp_path):
    def prepared(data):
        image = tf.io.decode_image(tf.io.decode_base64(data), 3, expand_animations=False)
        return tf.image.resize_with_pad(tf.image.convert_image_dtype(image, tf.float32), 8, 8)

    def serve(records):
        scores = tf.reduce_mean(tf.map_fn(prepared, records, fn_output_signature=tf.float32), [1, 2])
        return {"scores": scores, "label": tf.gather(["red", "green", "blue"], tf.argmax(scores, 1))}

    pixels = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)
    files = tf.io.encode_png(pixels), tf.io.encode_jpeg(pixels[:, :9]), tf.io.encode_png(pixels[:5, :, :1])
    save_function(tmp_path, serve)
    serves_alike(tmp_path, {"records": tf.io.encode_base64(files).numpy()})


def test_text_is_generated_and_spelt_out(tmp_path):
    letters = list("abcdé ")
    ids_of, letters_of = (tf_keras.layers.StringLookup(vocabulary=letters, invert=back) for back in (False, True))
    weights = tf.Variable(normal(7, 7))

    def serve(records):
        text, ids = records, ids_of(tf.strings.unicode_split(records, "UTF-8")).to_tensor()
        state = tf.reduce_sum(tf.gather(weights, ids), 1)
        for _ in tf.range(6):
            tf.autograph.experimental.set_loop_options(
                shape_invariants=[(text, tf.TensorShape([None])), (state, tf.TensorShape([None, 7]))]
            )
            state = tf.tanh(state @ weights)
            text += letters_of(tf.argmax(state, 1))
            if tf.reduce_all(tf.strings.regex_full_match(text, ".*  ")):
                break
        return {"text": text, "words": tf.strings.split(text).row_lengths()}

    save_function(tmp_path, serve, ids_of, letters_of, weights)
    serves_alike(tmp_path, {"records": texts("abé", "d?", "")})


def test_lines_of_csv_through_a_dataset(tmp_path):
    weights = tf.Variable(normal(2, 2))

    def serve(records):
        rows = tf.data.Dataset.from_tensor_slices(records).map(lambda line: tf.io.decode_csv(line, [0.0, 1.5, ""]))
        scores, names = tf.TensorArray(tf.float32, 0, True, infer_shape=False), tf.constant("")
        for first, second, name in rows.filter(lambda *row: row[2] != "skip").batch(2):
            scores = scores.write(scores.size(), tf.stack([first, second], 1) @ weights)
            names += tf.strings.reduce_join(name)
        total = 0.0
        for first, second, _ in iter(rows):
            total += first * second
        return {"scores": scores.concat(), "names": names, "total": total}

    save_function(tmp_path, serve, weights)
    serves_alike(tmp_path, {"records": texts("1,2,a", '3,,"b,c"', "0,0,skip", "-1,4,")})
