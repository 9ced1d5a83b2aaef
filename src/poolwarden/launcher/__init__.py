"""The part of `poolwarden run` that runs inside the program's processes.

`bootstrap/sitecustomize.py` calls `startup.install_hooks` in each new interpreter. Until the
program creates a pool, only `startup` and `import_hooks` are loaded. They import no module that
gevent must patch first, and no database library.
"""
