"""The logic of `poolwarden audit`.

`source_tree` finds the files. `deployments` reads what runs, `processes` how many workers each
command starts, and `python` and `parsers` the pools and server limits. `services` and
`stack_reader` join them into the values of `settings`, and `configuration` selects the deployments.
`loads`, `capacity` and `timeouts` check those for `report`.
"""
