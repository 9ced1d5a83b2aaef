"""A discrete-event simulation: the pool's core between a modelled application and server."""
