"""The command line of `tfkiln serve`. It follows TensorFlow Serving's, where a switch may be written `--flag=true`."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from tfkiln.errors import Error, did_you_mean
from tfkiln.serving import config
from tfkiln.serving.config import Config, Limits, Loading, ModelConfig
from tfkiln.serving.versions import version_folders

_HARMLESS = """
    allow_version_labels_for_unavailable_models enable_profiler enable_serialization_as_tensor_content
    enable_signature_method_name_check flush_filesystem_caches grpc_max_threads max_num_load_retries num_load_threads
    num_request_iterations_for_warmup num_unload_threads per_process_gpu_memory_fraction
    remove_unused_fields_from_bundle_metagraph rest_api_num_threads tensorflow_inter_op_parallelism
    xla_cpu_compilation_enabled xla_gpu_compilation_enabled
""".split()  # noqa: SIM905
"""TensorFlow Serving's flags that change no answer here."""
_SWITCHES = ("--enable_batching", "--enable_model_warmup", "--allow_libraries")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Error(f"{message}. See tfkiln serve --help.")


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() in ("true", "1")


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return int(text)


def _parser() -> _Parser:
    parser = _Parser("tfkiln serve", description="Serve models as TensorFlow Serving does.", allow_abbrev=False)
    add = parser.add_argument
    add("model", nargs="?", type=Path, metavar="MODEL", help="A model, a C library, or a folder of numbered versions.")
    add("--host", default="127.0.0.1", help="The address to listen on. There is no authentication.")
    add("--port", type=_port, default=8500, help="For gRPC. 0 turns it off.")
    add("--rest_api_port", type=_port, help="For REST. It is 8501 if MODEL is given, and otherwise off.")
    add("--model_name", help="By default MODEL's own name, or else `default`.")
    add("--model_base_path", help="A folder of numbered versions.")
    add("--model_config_file", type=Path, help="Several models, as a ModelServerConfig.")
    add("--model_config_file_poll_wait_seconds", type=float, default=0, help="How often to read that file again.")
    add("--file_system_poll_wait_seconds", type=float, default=1, help="How often to look for versions. 0 is never.")
    add("--load_retry_interval_micros", type=int, default=60_000_000, help="When to try a broken version again.")
    add("--saved_model_tags", help="With commas between them.")
    add("--enable_model_warmup", type=_boolean, default=True, help="Run the requests in assets.extra first.")
    add("--enable_batching", type=_boolean, default=False, help="Join requests whose rows are proved independent.")
    add("--batching_parameters_file", type=Path)
    add("--monitoring_config_file", type=Path, help="It may move the path of Prometheus's metrics.")
    add("--rest_api_timeout_in_ms", type=_positive, default=30_000, help="The longest that any request may take.")
    add("--max_request_bytes", type=_positive, default=Limits.request_bytes)
    add("--max_queued_requests", type=_positive, default=Limits.queued_requests)
    threads = "--threads", "--tensorflow_intra_op_parallelism", "--tensorflow_session_parallelism"
    add(*threads, type=int, default=0, metavar="N", help="How many threads one call may use.")
    add("--backend", default="auto", help="As for tfkiln run.")
    add("--allow_libraries", type=_boolean, default=False, help="Let a version be a C library, which is native code.")
    return parser


def read_flags(words: Sequence[str]) -> Config:
    flags = _parser().parse_args(_honoured(words))
    if flags.batching_parameters_file and not flags.enable_batching:
        raise Error("--batching_parameters_file needs --enable_batching. Add that, or leave it out.")
    rest_port = (8501 if flags.model else 0) if flags.rest_api_port is None else flags.rest_api_port
    if rest_port == flags.port:
        raise Error("--port and --rest_api_port are the same. Give each its own, or 0 for just one of them.")
    models = _models(flags)
    monitoring = flags.monitoring_config_file and config.read_text_message(
        "MonitoringConfig", flags.monitoring_config_file
    )
    loading = Loading(
        backend=flags.backend,
        threads=flags.threads if flags.threads > 0 else None,
        tags=flags.saved_model_tags and flags.saved_model_tags.split(","),
        warm_up=flags.enable_model_warmup,
        allow_libraries=flags.allow_libraries or not models[0].has_versions,
        batching=config.read_batching(flags.batching_parameters_file) if flags.enable_batching else None,
    )
    return Config(
        models=models,
        models_file=flags.model_config_file,
        default_name=models[0].name if flags.model and not flags.model_name else None,
        host=flags.host,
        grpc_port=flags.port,
        rest_port=rest_port,
        metrics_path=(monitoring and monitoring.prometheus_config.path) or "/monitoring/prometheus/metrics",
        poll_seconds=flags.file_system_poll_wait_seconds,
        models_poll_seconds=flags.model_config_file_poll_wait_seconds,
        retry_seconds=flags.load_retry_interval_micros / 1e6,
        loading=loading,
        limits=Limits(flags.max_request_bytes, flags.max_queued_requests, flags.rest_api_timeout_in_ms / 1e3),
    )


def _honoured(words: Sequence[str]) -> list[str]:
    kept, known = [], _parser()._option_string_actions
    for word in words:
        flag = word.partition("=")[0]
        if flag.removeprefix("--") in _HARMLESS:
            logging.getLogger("tfkiln").warning(f"{flag} is ignored: tfkiln has no use for it")
        elif flag.startswith("--") and flag not in known:
            raise Error(f"tfkiln serve does not honour {flag}.{did_you_mean(flag, known) or ' Leave it out.'}")
        else:
            kept.append(f"{word}=true" if word in _SWITCHES else word)
    return kept


def _models(flags: argparse.Namespace) -> list[ModelConfig]:
    if flags.model and (flags.model_config_file or flags.model_base_path):
        raise Error(f"{flags.model} is given beside --model_base_path or --model_config_file. Keep one of them.")
    if flags.model_config_file:  # As in TensorFlow Serving, whose image always passes the other two flags as well.
        return config.read_models(flags.model_config_file)
    if flags.model_base_path:
        return [ModelConfig(flags.model_name or "default", config.local_path(flags.model_base_path))]
    if flags.model is None:
        raise Error("there is nothing to serve. Give MODEL, --model_base_path or --model_config_file.")
    has_versions = flags.model.is_dir() and bool(version_folders(flags.model))
    return [ModelConfig(flags.model_name or flags.model.resolve().stem, flags.model, has_versions)]
