"""TensorFlow Serving's gRPC services, and gRPC's own health check."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from tfkiln.errors import Error
from tfkiln.serving import methods
from tfkiln.serving.messages import Code, RequestError, message
from tfkiln.serving.monitoring import Metrics, as_refusal
from tfkiln.serving.scheduling import Scheduler
from tfkiln.serving.servable import DEFAULT_SIGNATURE, Servable
from tfkiln.serving.versions import Registry

_SERVING, _NOT_SERVING = b"\x08\x01", b"\x08\x02"
"""The two values of a `HealthCheckResponse`."""
_TASKS = {
    "tensorflow/serving/classify": ("classification_result", methods.classification),
    "tensorflow/serving/regress": ("regression_result", methods.regression),
}


def _version_of(spec: Any) -> tuple[str, int | None, str | None]:
    return spec.name, spec.version.value if spec.HasField("version") else None, spec.version_label or None


@dataclass
class Services:
    registry: Registry
    scheduler: Scheduler
    metrics: Metrics

    def handlers(self) -> list[Any]:
        services = {
            "tensorflow.serving.PredictionService": {
                "Predict": self._method("PredictRequest", self.predict),
                "Classify": self._method("ClassificationRequest", self.classify),
                "Regress": self._method("RegressionRequest", self.regress),
                "MultiInference": self._method("MultiInferenceRequest", self.multi_inference),
                "GetModelMetadata": self._method("GetModelMetadataRequest", self.metadata),
            },
            "tensorflow.serving.ModelService": {
                "GetModelStatus": self._method("GetModelStatusRequest", self.status),
                "HandleReloadConfigRequest": self._method("ReloadConfigRequest", self.reload),
            },
            "grpc.health.v1.Health": {"Check": grpc.unary_unary_rpc_method_handler(self.health)},
        }
        return [grpc.method_handlers_generic_handler(name, handlers) for name, handlers in services.items()]

    def _method(self, request_type: str, answer: Callable[[Any, float | None], Awaitable[Any]]) -> Any:
        """`answer` takes the request and the seconds that the client will wait."""

        async def handle(data: bytes, context: Any) -> bytes:
            start, request, code = time.perf_counter(), message(request_type)(), None
            try:
                request.ParseFromString(data)
                response: bytes = (await answer(request, context.time_remaining())).SerializeToString()
            except DecodeError:
                code, text = Code.INVALID_ARGUMENT, f"the request is not a {request_type}."
            except Exception as error:
                code, text = as_refusal(error)
            model = request.model_spec.name if hasattr(request, "model_spec") else ""
            self.metrics.observe(model, "grpc", answer.__name__, code, time.perf_counter() - start)
            if code:
                await context.abort(
                    grpc.StatusCode[code.name], text.encode("ascii", "backslashreplace")[:2000].decode()
                )
            return response

        return grpc.unary_unary_rpc_method_handler(handle)

    def _servable(self, spec: Any) -> Servable:
        return self.registry.find(*_version_of(spec))

    async def predict(self, request: Any, seconds: float | None) -> Any:
        servable, key = self._servable(request.model_spec), request.model_spec.signature_name
        endpoint = servable.endpoint(key)
        feed = methods.tensors_feed(endpoint, request.inputs, self.scheduler.limits.request_bytes)
        response = message("PredictResponse")(model_spec=methods.model_spec(servable, key or DEFAULT_SIGNATURE))
        methods.fill_outputs(
            response.outputs, await self.scheduler.call(endpoint, feed, seconds), request.output_filter
        )
        return response

    async def _on_examples(
        self, servable: Servable, key: str, given: Any, seconds: float | None, make: Callable[..., Any]
    ) -> tuple[Any, Any]:
        """The response's `ModelSpec`, and what `make` makes of the outputs."""
        endpoint = servable.endpoint(key)
        feed = methods.examples_feed(endpoint, given, self.scheduler.limits.request_bytes)
        outputs = await self.scheduler.call(endpoint, feed, seconds)
        return methods.model_spec(servable, key or DEFAULT_SIGNATURE), make(feed, outputs)

    async def classify(self, request: Any, seconds: float | None) -> Any:
        servable, key = self._servable(request.model_spec), request.model_spec.signature_name
        spec, result = await self._on_examples(servable, key, request.input, seconds, methods.classification)
        return message("ClassificationResponse")(model_spec=spec, result=result)

    async def regress(self, request: Any, seconds: float | None) -> Any:
        servable, key = self._servable(request.model_spec), request.model_spec.signature_name
        spec, result = await self._on_examples(servable, key, request.input, seconds, methods.regression)
        return message("RegressionResponse")(model_spec=spec, result=result)

    async def multi_inference(self, request: Any, seconds: float | None) -> Any:
        specs = [task.model_spec for task in request.tasks]
        if len({spec.name for spec in specs}) != 1 or len({spec.signature_name for spec in specs}) < len(specs):
            raise Error("the tasks must be for one model, and each for another signature.")
        servable, response = self._servable(specs[0]), message("MultiInferenceResponse")()
        for task in request.tasks:
            if task.method_name not in _TASKS:
                raise RequestError(Code.UNIMPLEMENTED, f"Unsupported signature method_name: {task.method_name}")
            field, make = _TASKS[task.method_name]
            spec, result = await self._on_examples(
                servable, task.model_spec.signature_name, request.input, seconds, make
            )
            response.results.add(model_spec=spec, **{field: result})
        return response

    async def metadata(self, request: Any, _: float | None) -> Any:
        if set(request.metadata_field) != {"signature_def"}:
            raise Error("metadata_field must be signature_def.")
        return methods.metadata(self._servable(request.model_spec))

    async def status(self, request: Any, _: float | None) -> Any:
        return self.registry.status(*_version_of(request.model_spec))

    async def reload(self, request: Any, _: float | None) -> Any:
        raise RequestError(
            Code.UNIMPLEMENTED,
            "a request may not name a file. Edit the file of --model_config_file, "
            "and have it read again with --model_config_file_poll_wait_seconds.",
        )

    async def health(self, _request: bytes, _context: Any) -> bytes:
        return _SERVING if self.registry.is_ready else _NOT_SERVING
