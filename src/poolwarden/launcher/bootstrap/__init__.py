"""The directory that `poolwarden run` puts first on PYTHONPATH. It shadows only sitecustomize."""
