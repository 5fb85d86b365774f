from support.keras_files import keras  # noqa: F401
from support.sessions import quick_on_reference  # noqa: F401
