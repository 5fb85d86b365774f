"""TensorFlow Serving's REST API, with health and metrics beside it."""

import asyncio
import re
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from aiohttp import web
from aiohttp.http import HttpProcessingError
from google.protobuf import json_format

from tfkiln.errors import Error
from tfkiln.serving import json_tensors, methods
from tfkiln.serving.messages import Code, RequestError, message
from tfkiln.serving.monitoring import Metrics, as_refusal
from tfkiln.serving.scheduling import Scheduler
from tfkiln.serving.servable import Servable
from tfkiln.serving.versions import Registry

_MODEL = r"/v1/models/([^/:]+)(?:/versions/([0-9]{1,19})|/labels/([^/:]+))?"
_ROUTES = {
    "POST": re.compile(f"{_MODEL}:(predict|classify|regress)", re.IGNORECASE | re.ASCII),
    "GET": re.compile(f"{_MODEL}(?:/(metadata))?", re.IGNORECASE | re.ASCII),
}
_HTTP_STATUSES = {
    Code.INVALID_ARGUMENT: 400,
    Code.NOT_FOUND: 404,
    Code.RESOURCE_EXHAUSTED: 413,
    Code.UNAVAILABLE: 503,
    Code.DEADLINE_EXCEEDED: 504,
}


def _json(body: Any, status: int = 200) -> web.Response:
    return web.Response(body=json_tensors.dump(body), status=status, content_type="application/json")


def _as_dict(proto: Any) -> dict[str, Any]:
    pool = message("ModelSpec").DESCRIPTOR.file.pool
    return json_format.MessageToDict(
        proto, always_print_fields_with_no_presence=True, preserving_proto_field_name=True, descriptor_pool=pool
    )


@dataclass
class RestApi:
    registry: Registry
    scheduler: Scheduler
    metrics: Metrics
    metrics_path: str

    async def handle(self, request: web.BaseRequest) -> web.Response:
        route = _ROUTES.get(request.method)
        found = route.fullmatch(request.path) if route else None
        if found is None:
            return self._beside_the_api(request)
        name, digits, label, method = found.groups()
        version, method = int(digits) if digits else None, (method or "status").lower()
        start, code = time.perf_counter(), None
        try:
            if method == "status":
                response = _json(_as_dict(self.registry.status(name, version, label)))
            elif method == "metadata":
                response = _json(_as_dict(methods.metadata(self.registry.find(name, version, label))))
            else:
                body = json_tensors.parse(await self._body(request))
                response = _json(await self._infer(self.registry.find(name, version, label), method, body))
        except Exception as error:
            code, text = as_refusal(error)
            response = _json({"error": text}, _HTTP_STATUSES.get(code, 500))
        self.metrics.observe(name, "rest", method, code, time.perf_counter() - start)
        return response

    def _beside_the_api(self, request: web.BaseRequest) -> web.Response:
        if request.path in ("/health", "/healthz"):
            return _json({"ready": self.registry.is_ready}, 200 if self.registry.is_ready else 503)
        if request.path in (self.metrics_path, "/metrics"):
            return web.Response(body=self.metrics.text(), content_type="text/plain", charset="utf-8")
        status = 400 if request.path.startswith("/v1/") else 404
        return _json({"error": f"Malformed request: {request.method} {request.rel_url.raw_path[:200]!a}"}, status)

    async def _body(self, request: web.BaseRequest) -> bytes:
        limits, content = self.scheduler.limits, request.content
        methods.check_size(request.content_length or 0, limits.request_bytes)
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        try:
            body = bytearray(content.read_nowait())
            if not content.at_eof():  # Most requests have arrived whole, and a timer would slow them.
                async with asyncio.timeout(limits.seconds):
                    async for chunk in content.iter_any():
                        body += chunk
                        methods.check_size(len(body), limits.request_bytes)
        except TimeoutError:
            raise RequestError(Code.DEADLINE_EXCEEDED, f"the request did not arrive in {limits.seconds:g} s.") from None
        except (HttpProcessingError, web.RequestPayloadError, ConnectionError):
            raise Error("the request's body is cut short, or is not encoded as its headers say.") from None
        methods.check_size(len(body), limits.request_bytes)
        return bytes(body)

    async def _infer(self, servable: Servable, method: str, request: dict[str, Any]) -> dict[str, Any]:
        endpoint = servable.endpoint(request.get("signature_name", ""))
        if method == "predict":
            outputs = await self.scheduler.call(endpoint, json_tensors.predict_feed(endpoint, request))
            return json_tensors.predict_response(outputs, by_rows="instances" in request)
        feed = methods.examples_feed(
            endpoint, json_tensors.examples_input(request), self.scheduler.limits.request_bytes
        )
        outputs = await self.scheduler.call(endpoint, feed)
        if method == "regress":
            return {"results": [np.float32(each.value) for each in methods.regression(feed, outputs).regressions]}
        rows = methods.classification(feed, outputs).classifications
        return {"results": [[[each.label, np.float32(each.score)] for each in row.classes] for row in rows]}
