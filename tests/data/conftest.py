from data.token_formats import temporary_cache  # noqa: F401
