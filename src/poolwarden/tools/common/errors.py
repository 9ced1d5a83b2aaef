"""Errors in the command line's inputs: servers, metrics and configuration files."""


class InputError(Exception):
    """An input is unreachable or invalid. The message names the cause and contains no secret."""


class ServerFull(InputError):
    """The server refused the connection because it has no free connection slot."""
