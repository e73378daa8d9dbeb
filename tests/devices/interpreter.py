"""Makes Triton's interpreter quicker, and changes nothing that it computes."""

import functools


@functools.cache
def quicken():
    """It patches `triton.language` again at every call of a helper. Once per launch and module is enough."""
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def fresh_launch(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, fresh_launch
