"""Starts the listeners, watches for new versions, and drains on a signal."""

import asyncio
import logging
import signal
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack

import grpc
import uvloop
from aiohttp import web

from tfkiln.errors import Error, printable
from tfkiln.serving.config import Config, read_models
from tfkiln.serving.flags import read_flags
from tfkiln.serving.monitoring import Metrics
from tfkiln.serving.rest import RestApi
from tfkiln.serving.rpc import Services
from tfkiln.serving.scheduling import Scheduler
from tfkiln.serving.versions import Registry

_log = logging.getLogger("tfkiln")


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        """Text from a model or a request can neither reach the terminal as control codes nor pass for another entry."""
        return printable(super().formatMessage(record)).replace("\n", "\n    ")


def serve(words: Sequence[str]) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    _log.addHandler(handler)
    _log.setLevel(logging.INFO)
    logging.getLogger("aiohttp").setLevel(logging.CRITICAL)  # It logs a traceback for each client's malformed request.
    config = read_flags(words)
    registry = _loaded(config)
    threading.Thread(target=_watch, args=(config, registry), name="tfkiln-versions", daemon=True).start()
    uvloop.run(_listen(config, registry))


def _loaded(config: Config) -> Registry:
    """An empty folder of versions is waited for. A missing one, or a sole model that is broken, is an error."""
    if missing := [model.path for model in config.models if model.has_versions and not model.path.is_dir()]:
        raise Error(f"there is no folder {missing[0]}. Give the one that holds the numbered versions.")
    if missing := [model.path for model in config.models if not model.path.exists()]:
        raise Error(f"there is no file or folder {missing[0]}.")
    registry = Registry(config)
    registry.refresh(config.models)
    for served in registry.models.values():
        if not served.available and not served.model.has_versions:
            raise Error(f"{served.model.path} cannot be served, for the reason above.")
        if not served.available:
            _log.warning(f"waiting for a version of {served.model.name} that works, such as {served.model.path / '1'}")
    return registry


def _watch(config: Config, registry: Registry) -> None:
    periods = [each for each in (config.poll_seconds, config.models_poll_seconds) if each > 0]
    models, read_at, complaint = config.models, time.monotonic(), ""
    while periods and any(model.has_versions for model in models):
        time.sleep(min(periods))
        if config.models_file and 0 < config.models_poll_seconds <= time.monotonic() - read_at:
            try:
                models, read_at, complaint = read_models(config.models_file), time.monotonic(), ""
            except Error as error:
                if str(error) != complaint:
                    _log.error(f"the models stay as they are: {error}")
                complaint = str(error)
        registry.refresh(models)


async def _listen(config: Config, registry: Registry) -> None:
    scheduler, stop = Scheduler(config.limits, config.loading.batching), asyncio.Event()
    metrics = Metrics(registry, scheduler)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with AsyncExitStack() as listeners:
        if config.grpc_port:
            server = await _start_grpc(config, Services(registry, scheduler, metrics))
            listeners.push_async_callback(server.stop, config.limits.seconds)
        if config.rest_port:
            runner = await _start_rest(config, RestApi(registry, scheduler, metrics, config.metrics_path))
            listeners.push_async_callback(runner.cleanup)
        await stop.wait()
        _log.info(f"stopping, once {scheduler.pending} requests have been answered")


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


async def _start_grpc(config: Config, services: Services) -> grpc.aio.Server:
    options = {"grpc.max_receive_message_length": min(config.limits.request_bytes, 2**31 - 1), "grpc.so_reuseport": 0}
    server, address = (
        grpc.aio.server(handlers=services.handlers(), options=list(options.items())),
        _address(config.host, config.grpc_port),
    )
    try:
        server.add_insecure_port(address)
    except RuntimeError:
        raise Error(f"cannot listen on {address}. Stop what is using it, or give another --port or --host.") from None
    await server.start()
    _log.info(f"gRPC is on {address}")
    return server


async def _start_rest(config: Config, api: RestApi) -> web.BaseRunner:
    server = web.Server(api.handle, access_log=None, handler_cancellation=True)
    runner, address = (
        web.ServerRunner(server, shutdown_timeout=config.limits.seconds),
        _address(config.host, config.rest_port),
    )
    await runner.setup()
    try:
        await web.TCPSite(runner, config.host, config.rest_port, backlog=1024).start()
    except OSError:
        raise Error(
            f"cannot listen on {address}. Stop what is using it, or give another --rest_api_port or --host."
        ) from None
    for name in api.registry.models:
        _log.info(f"REST is on http://{address}/v1/models/{name}")
    return runner
