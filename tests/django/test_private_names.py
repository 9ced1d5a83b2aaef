"""Fails when Django removes a private name that `poolwarden.django.private` uses."""

import inspect

import pytest
from django.db.backends.postgresql.base import DatabaseWrapper


@pytest.mark.parametrize(
    ("name", "expected_parameters"),
    [
        ("_close", []),
        ("_set_autocommit", ["autocommit"]),
        ("_configure_connection", ["connection"]),
        ("_configure_role", ["connection"]),
        ("_configure_timezone", ["connection"]),
    ],
)
def test_private_method_has_expected_parameters(name, expected_parameters):
    parameters = inspect.signature(vars(DatabaseWrapper)[name]).parameters
    assert list(parameters) == ["self", *expected_parameters]
