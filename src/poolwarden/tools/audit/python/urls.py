"""Models of the `urllib.parse` functions that settings apply to a database URL."""

import re
from dataclasses import replace
from urllib.parse import parse_qsl

from poolwarden.tools.audit.python.values import (
    Call,
    Value,
    create_dictionary,
    create_namespace,
    create_unresolved,
    get_reason,
    list_strings,
    map_options,
    merge_values,
)
from poolwarden.tools.audit.targets import UNRESOLVED

URL_FUNCTIONS = frozenset(
    f"urllib.parse.{name}" for name in ("urlparse", "urlsplit", "parse_qsl", "parse_qs")
)
# `urlsplit` raises an error for a port that is unresolved.
_URL = re.compile(
    r"(?P<scheme>[\w+.-]+)://"
    r"(?P<netloc>(?:(?P<username>[^:/?#]*)(?::(?P<password>[^/?#]*))?@)?"
    r"(?P<hostname>[^:/?#]+)?(?::(?P<port>[^/?#]+))?)"
    r"(?P<path>[^?#]*)\??(?P<query>[^#]*)#?(?P<fragment>.*)"
)
_MAX_URL_LENGTH = 1000


def apply_url_function(call: Call, text: Value) -> Value:
    if "parse_qs" in call.name:
        return map_options(lambda option: _parse_query(option, call), text)
    reason, texts = get_reason(text), list_strings(text)
    if texts and all(UNRESOLVED in url and _URL.match(url[:_MAX_URL_LENGTH]) for url in texts):
        # Only the components that contain the marker are unresolved.
        text = merge_values(replace(text, data=url) for url in texts)
    return map_options(lambda option: _split_url(option, reason), text)


def _split_url(url: Value, reason: str) -> Value:
    unresolved = create_unresolved(reason or "it is not a known URL", url.location)
    is_text = isinstance(url.data, str) and len(url.data) <= _MAX_URL_LENGTH
    if not (is_text and (match := _URL.fullmatch(url.data))):
        return unresolved
    components = create_dictionary({})
    for name, text in match.groupdict().items():
        is_number = name == "port" and text and text.isdecimal()
        component = replace(url, data=int(text) if is_number else text)
        is_open = text and UNRESOLVED in text
        components[name] = merge_values([component, unresolved]) if is_open else component
    return create_namespace(components, url.location)


def _parse_query(query: Value, call: Call) -> Value:
    if not isinstance(query.data, str):
        return create_unresolved(get_reason(query) or "it is not a string", query.location)
    pairs = [[replace(query, data=text) for text in pair] for pair in parse_qsl(query.data)]
    if call.name.endswith("parse_qsl"):
        return replace(query, data=[replace(query, data=pair) for pair in pairs])
    lists = {key.data: replace(query, data=[item]) for key, item in pairs}
    return replace(query, data=create_dictionary(lists, call.branches))
