from support.keras_files import keras  # noqa: F401
