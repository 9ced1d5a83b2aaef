"""Django's settings are global, so everything that runs it in the test process shares these."""

import functools

import django
from django.conf import settings


@functools.cache
def set_up_django() -> None:
    settings.configure(
        ALLOWED_HOSTS=["*"],
        DEBUG_PROPAGATE_EXCEPTIONS=True,
        INSTALLED_APPS=["django.contrib.postgres"],
        LOGGING_CONFIG=None,
    )
    django.setup()
