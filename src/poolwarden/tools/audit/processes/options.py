"""Reads the options of a command line."""

import re
from collections.abc import Sequence
from dataclasses import replace

from poolwarden.tools.audit.entries import Entry


def find_option(words: Sequence[Entry], *flags: str) -> Entry | None:
    """The last value of an option, written as `--name value`, `--name=value` or `-nvalue`."""
    found = None
    for word, following in zip(words, [*words[1:], None], strict=False):
        for flag in flags:
            if word.text == flag and following:
                found = replace(following, name=flag)
            elif word.text.startswith(f"{flag}=") or (
                len(flag) == 2 and word.text.startswith(flag)
            ):
                found = replace(word, name=flag, text=word.text[len(flag) :].removeprefix("="))
    return found


def split_python_arguments(arguments: Sequence[Entry]) -> tuple[str, list[Entry]]:
    """The interpreter's mode, which is `-m`, `-c` or "" for a script, and the words after it."""
    index = 0
    while index < len(arguments) and (text := arguments[index].text).startswith("-"):
        if match := re.fullmatch(r"-[bBdEiIOPqsSuvx]*([mc])(.*)", text, re.DOTALL):
            operand = [replace(arguments[index], text=match[2])] if match[2] else []
            return f"-{match[1]}", [*operand, *arguments[index + 1 :]]
        if text == "-":
            return "-c", []
        index += 2 if text in ("-W", "-X") else 1
    return "", list(arguments[index:])
