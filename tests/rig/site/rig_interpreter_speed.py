"""Spares Triton's interpreter work that has no effect on a kernel's results."""

import dataclasses


def speed_up(interpreter):
    _patch_once_per_launch(interpreter)
    builder = interpreter.interpreter_builder
    if not builder.options.debug:  # It works out every overflow check, and then ignores it.
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _patch_once_per_launch(interpreter):
    """It would patch `triton.language` again at every call of a helper function."""
    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    scopes = {}

    def patch_once(function):
        module = id(function.__globals__)
        if module not in scopes:
            scopes[module] = patch(function)
        return scopes[module]

    def launch_afresh(*args, **kwargs):
        scopes.clear()
        try:
            return launch(*args, **kwargs)
        finally:
            scopes.clear()

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
