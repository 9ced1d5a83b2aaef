"""The built-in functions that take and return sequences, applied to lists of abstract values."""

from poolwarden.tools.audit.python.values import (
    Call,
    Dictionary,
    Value,
    create_unresolved,
    get_reason,
    get_truth,
    map_options,
    merge_values,
)

SEQUENCE_FUNCTIONS = frozenset(
    {"list", "tuple", "set", "frozenset", "sorted", "reversed", "enumerate", "zip", "filter"}
    | {"all", "any"}
)


def apply_sequence_function(call: Call) -> Value:
    """`sorted`, `reversed` and `set` keep the order, which no connection count depends on."""
    location, arguments = call.location, call.arguments

    def apply_to_options(*options: Value) -> Value:
        lists = [items for option in options if (items := list_items(option)) is not None]
        if len(lists) < len(options):
            reason = next(filter(None, map(get_reason, options)), "it is not a list")
            return create_unresolved(reason, location)
        items = lists[0]
        match call.name:
            case "enumerate":
                start = call.get_argument(1, "start")
                first = start.data if start and isinstance(start.data, int) else 0
                pairs = enumerate(items, first)
                items = [Value([Value(i, location), item], location) for i, item in pairs]
            case "zip":
                items = [Value(list(row), location) for row in zip(*lists, strict=False)]
            case "filter":
                items = [item for item in items if get_truth(item) is not False]
            case "all" | "any":
                return _reduce_truths(items, call)
        return Value(list(items), location)

    if not arguments:
        return Value([], location)
    if call.name == "filter":
        predicate, sequence = arguments[0].data, arguments[-1]
        is_truth_test = predicate is None or getattr(predicate, "name", "") == "bool"
        if not is_truth_test and get_truth(sequence) is not False:
            return create_unresolved("filter() is not evaluated", location)
        return map_options(apply_to_options, sequence)
    return map_options(apply_to_options, *(arguments if call.name == "zip" else arguments[:1]))


def list_items(iterable: Value) -> list[Value] | None:
    """The elements of a list or the keys of a dictionary. None if they are unresolved."""
    data = iterable.data
    if isinstance(data, Dictionary) and not data.unresolved_keys:
        return [Value(key, iterable.location) for key in data]
    return data if isinstance(data, list) else None


def convert_pairs(value: Value) -> Value:
    """A list of pairs as a dictionary. Any other value is unchanged."""
    if not isinstance(value.data, list):
        return value
    dictionary = Dictionary()
    for pair in value.data:
        match pair.data:
            case [Value(data=str(key)), item]:
                dictionary[key] = item
            case _:
                return create_unresolved("one of its keys is computed", value.location)
    return Value(dictionary, value.location)


def has_only_undecided_items(iterable: Value) -> bool:
    """Whether there are items, and each is unresolved or is a tuple with an unresolved field."""
    items = list_items(iterable) or []
    return bool(items) and all(any(map(get_reason, list_items(item) or [item])) for item in items)


def _reduce_truths(items: list[Value], call: Call) -> Value:
    short_circuit = call.name == "any"
    if any(get_truth(item) is short_circuit for item in items):
        return Value(short_circuit, call.location)
    undecided = [item for item in items if get_truth(item) is None]
    return merge_values(undecided) if undecided else Value(not short_circuit, call.location)
