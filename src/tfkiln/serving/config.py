"""What to serve and how, from the command line and from TensorFlow Serving's configuration files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from tfkiln.errors import Error
from tfkiln.serving.messages import message


@dataclass(frozen=True)
class ModelConfig:
    """Of the versions under `path`, the `latest` few that load are served, or else just the `specific` ones."""

    name: str
    path: Path
    has_versions: bool = True
    latest: int | None = 1
    specific: Sequence[int] = ()
    labels: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Batching:
    max_batch_size: int = 1000
    batch_timeout_micros: int = 0
    max_enqueued_batches: int = 10
    num_batch_threads: int = 2


@dataclass(frozen=True)
class Loading:
    backend: str = "auto"
    threads: int | None = None
    tags: Sequence[str] | None = None
    warm_up: bool = True
    allow_libraries: bool = False
    batching: Batching | None = None


@dataclass(frozen=True)
class Limits:
    request_bytes: int = 64 << 20
    queued_requests: int = 1024
    seconds: float = 30


@dataclass(frozen=True)
class Config:
    models: Sequence[ModelConfig]
    models_file: Path | None
    default_name: str | None
    """The model that answers to `default` as well, since the user gave it no name."""
    host: str
    grpc_port: int
    rest_port: int
    metrics_path: str
    poll_seconds: float
    models_poll_seconds: float
    retry_seconds: float
    loading: Loading
    limits: Limits


def read_text_message(name: str, file: Path) -> Any:
    try:
        return text_format.Parse(file.read_text(encoding="utf-8-sig"), message(name)())
    except OSError as error:
        raise Error(f"cannot read {file}: {error.strerror}.") from error
    except (text_format.ParseError, UnicodeDecodeError) as error:
        raise Error(f"{file} is not a {name} in protocol buffers' text format: {error}") from error


def read_models(file: Path) -> list[ModelConfig]:
    models = list(map(_model, read_text_message("ModelServerConfig", file).model_config_list.config))
    if not models or len({model.name for model in models}) < len(models):
        raise Error(f"{file} must have a model_config_list, in which each model has a name of its own.")
    return models


def _model(config: Any) -> ModelConfig:
    if config.model_platform not in ("", "tensorflow") or config.HasField("logging_config"):
        raise Error(f"the model {config.name} asks for another platform or for request logging. Leave that out.")
    if not config.name or not config.base_path:
        raise Error("each model in the configuration needs a name and a base_path.")
    policy = config.model_version_policy
    takes_latest = policy.WhichOneof("policy_choice") in (None, "latest")
    return ModelConfig(
        config.name,
        local_path(config.base_path),
        latest=max(policy.latest.num_versions, 1) if takes_latest else None,
        specific=list(policy.specific.versions),
        labels=dict(config.version_labels),
    )


def local_path(text: str) -> Path:
    if "://" in text:
        raise Error(f"{text} is not a local path. Mount it, or copy it to a local folder.")
    return Path(text)


def read_batching(file: Path | None) -> Batching:
    """The other parameters concern padding and splitting, which tfkiln does not need."""
    given = read_text_message("BatchingParameters", file).ListFields() if file else []
    values = {field.name: value.value for field, value in given if hasattr(Batching, field.name)}
    if invalid := [name for name, value in values.items() if value < (0 if "timeout" in name else 1)]:
        raise Error(f"{invalid[0]} in {file} is too small. Give a positive number.")
    return Batching(**values)
