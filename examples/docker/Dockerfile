# Serves the demo from an image that has no compiler. From the repository's root:
#   docker build -f examples/docker/Dockerfile -t waves . && docker run -p 127.0.0.1:8501:8501 waves

FROM python:3.12 AS build
COPY . /tfkiln
RUN python -m venv /venv && /venv/bin/pip install --no-cache-dir '/tfkiln[serve]'
RUN /venv/bin/tfkiln convert /tfkiln/examples/waves/model --to c -o /waves

FROM python:3.12-slim
COPY --from=build /venv /venv
COPY --from=build /waves /waves
USER nobody
EXPOSE 8500 8501
ENTRYPOINT ["/venv/bin/tfkiln", "serve", "/waves", "--host", "0.0.0.0"]
