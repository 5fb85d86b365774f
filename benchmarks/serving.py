"""Throughput and latency of `tfkiln serve` with 64 connections, on loopback.

    serving.py rest CASE    against an empty endpoint, and against TensorFlow, both on the same HTTP server
    serving.py grpc CASE    against the same model called in this process

The load comes from this process, so it shares the machine's cores with the server. A figure is the median of three
rounds, in which the servers take turns.
"""

import argparse
import asyncio
import json
import statistics
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import grpc
import numpy as np
import orjson
import uvloop
from aiohttp import web
from engines import Case
from servers import Server

import tfkiln
from tfkiln.formats.tensors import to_proto
from tfkiln.serving.messages import message

CONNECTIONS, ROUNDS = 64, 3


async def measure(connect, seconds):
    """`connect` gives a function that makes one request. Gives requests a second, and percentiles in seconds."""
    latencies, start = [], time.perf_counter()

    async def client():
        request = await connect()
        while (sent := time.perf_counter()) < start + seconds:
            await request()
            latencies.append(time.perf_counter() - sent)

    await asyncio.gather(*(client() for _ in range(CONNECTIONS)))
    return len(latencies) / (time.perf_counter() - start), *np.percentile(latencies, [50, 99])


def over_rest(server, feed):
    body = json.dumps({"inputs": {name: x.tolist() for name, x in feed.items()}}).encode()
    data = b"POST /v1/models/default:predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (
        len(body),
        body,
    )

    async def connect():
        reader, writer = await asyncio.open_connection("127.0.0.1", server.rest_port)

        async def request():
            writer.write(data)
            head = await reader.readuntil(b"\r\n\r\n")
            assert head.startswith(b"HTTP/1.1 200"), head
            await reader.readexactly(int(head.partition(b"Content-Length: ")[2].partition(b"\r")[0]))

        return request

    return connect


def over_grpc(server, feed):
    inputs = {name: to_proto(x) for name, x in feed.items()}
    data = message("PredictRequest")(model_spec={"name": "default"}, inputs=inputs).SerializeToString()

    async def connect():
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        channel = grpc.aio.insecure_channel(f"127.0.0.1:{server.grpc_port}", options)
        return lambda: channel.unary_unary("/tensorflow.serving.PredictionService/Predict")(data)

    return connect


def in_process(run, feed, seconds):
    latencies = []
    while sum(latencies) < seconds:
        start = time.perf_counter()
        run(feed)
        latencies.append(time.perf_counter() - start)
    return len(latencies) / sum(latencies), *np.percentile(latencies, [50, 99])


async def stand_in(port, model):
    """The same HTTP server as tfkiln's, with TensorFlow behind it, or with nothing."""
    if model:
        import tensorflow as tf

        loaded = tf.saved_model.load(model)
        signature = loaded.signatures["serving_default"]
        dtypes = {name: spec.dtype for name, spec in signature.structured_input_signature[1].items()}

    async def handle(request):
        body, outputs = await request.read(), {}
        if model and body:
            feed = {name: tf.constant(x, dtypes[name]) for name, x in orjson.loads(body)["inputs"].items()}
            outputs = {name: y.numpy() for name, y in signature(**feed).items()}
        return web.Response(
            body=orjson.dumps(outputs, option=orjson.OPT_SERIALIZE_NUMPY), content_type="application/json"
        )

    runner = web.ServerRunner(web.Server(handle, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, backlog=1024).start()
    await asyncio.Event().wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["rest", "grpc", "stand-in"])
    parser.add_argument("case", type=Path, nargs="?")
    parser.add_argument("--seconds", type=float, default=3, help="of each turn")
    for flag in ("--port", "--rest_api_port", "--model"):
        parser.add_argument(flag, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.what == "stand-in":
        uvloop.run(stand_in(int(args.rest_api_port), args.model))
    case = Case(args.case)
    feed, other = case.calls[0][0], (sys.executable, __file__, "stand-in")
    with ExitStack() as stack:

        def loaded(server, protocol):
            connect = protocol(stack.enter_context(server), feed)
            return lambda: loop.run(measure(connect, args.seconds))

        loop = stack.enter_context(asyncio.Runner(loop_factory=uvloop.new_event_loop))
        if args.what == "rest":
            entrants = {
                "tfkiln serve": loaded(Server(case.model), over_rest),
                "an empty endpoint": loaded(Server(program=other), over_rest),
                "TensorFlow": loaded(Server(f"--model={case.model}", program=other), over_rest),
            }
        else:
            run = tfkiln.load(case.model).compile()
            run(feed)
            entrants = {
                "tfkiln serve": loaded(Server(case.model), over_grpc),
                "in process": lambda: in_process(run, feed, args.seconds),
            }
        rounds = [{name: turn() for name, turn in entrants.items()} for _ in range(ROUNDS)]
    print(f"{'':20}{'a second':>10}{'p50 ms':>10}{'p99 ms':>10}")
    for name in entrants:
        rate, median, tail = map(statistics.median, zip(*(each[name] for each in rounds), strict=True))
        print(f"{name:20}{rate:10.1f}{median * 1e3:10.2f}{tail * 1e3:10.2f}")


if __name__ == "__main__":
    main()
