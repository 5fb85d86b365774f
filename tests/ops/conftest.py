from support.sessions import quick_on_reference  # noqa: F401
