from frcnn.config.settings import Kind, Section  # noqa: F401
