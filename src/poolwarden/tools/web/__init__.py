"""The page of the playground and of `watch --web`, and its server."""
