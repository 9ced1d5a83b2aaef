"""Installs the hooks, and then runs the `sitecustomize` module that this one shadows.

Every Python process under `poolwarden run` imports this file, so it uses no recent syntax.
"""

import os
import sys


def _install_hooks() -> None:
    try:
        from poolwarden.launcher.startup import install_hooks
    except (ImportError, SyntaxError) as error:
        sys.stderr.write(f"poolwarden: not active in {sys.executable}: {error}\n")
    else:
        install_hooks()


def _import_shadowed_module() -> None:
    directory = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != directory]
    this_module = sys.modules.pop(__name__)
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault(__name__, this_module)


try:
    _install_hooks()
finally:
    _import_shadowed_module()
