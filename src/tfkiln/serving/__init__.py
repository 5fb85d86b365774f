"""`tfkiln serve`: TensorFlow Serving's flags, REST API and gRPC services, in front of compiled models.

A request passes `rest` or `rpc`, finds its `servable` in `versions`, and is run by `scheduling` or `batching`.
"""
