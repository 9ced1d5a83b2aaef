"""The options in the INI files that a uWSGI command line names."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.environment import Environment
from poolwarden.tools.audit.parsers.ini import iter_lines, parse_sections
from poolwarden.tools.audit.processes.container_files import ContainerFiles

_INI_REFERENCE = re.compile(r"--ini=.*|.*\.ini(?::\w+)?")
_OTHER_FORMAT = re.compile(r".*\.(?:ya?ml|xml|json)(?::\w+)?")
_MAX_DEPTH = 5
_MAX_FILES = 100


def read_uwsgi_options(
    words: Sequence[Entry], environment: Environment, container: ContainerFiles
) -> tuple[list[Entry], set[str] | None]:
    """The options in file order, and the names of those set after the last unreadable file.

    The latter is None if every file was read.
    """
    final_names: set[str] | None = None
    uncertainties: dict[str, str] = {}
    file_counter = count(1)

    def iter_options(reference: str, parent: Entry | None, depth: int) -> Iterator[Entry]:
        nonlocal final_names
        name, _, section_name = reference.removeprefix("--ini=").partition(":")
        source = container.read_file(name) if name else parent
        if source is None or depth > _MAX_DEPTH or next(file_counter) > _MAX_FILES:
            final_names = set()
            return
        for section in parse_sections(iter_lines(source), allow_no_value=True):
            is_enabled, subject, pattern = True, "", ""
            for entry in section.entries if section.name == (section_name or "uwsgi") else ():
                text = re.sub(r"\$\((\w+)\)", r"${\1}", re.sub(r"\s+[#;].*", "", entry.text))
                if entry.name in ("if-env", "if-not-env"):
                    is_enabled = bool(environment.get_variable(text)) == (entry.name == "if-env")
                    subject = text
                elif entry.name in ("end", "endif", "end-if", "endfor", "end-for"):
                    is_enabled, pattern = True, ""
                elif not is_enabled:
                    # A missing source of variables may enable it after all.
                    if not environment.get_variable(subject):
                        uncertainties[entry.name] = environment.get_uncertainty(subject)
                elif entry.name == "for-glob":
                    pattern = text
                elif entry.name in ("ini", "include"):
                    names = container.match_files(pattern) if pattern and text == "%(_)" else []
                    for included in names or [text]:
                        yield from iter_options(included, source, depth + 1)
                else:
                    if final_names is not None:
                        final_names.add(entry.name)
                    text = text.replace("%(_)", f"${{{subject}}}")
                    yield environment.interpolate_entry(replace(entry, text=text))

    references = [
        word
        for flag, word in zip([None, *words], words, strict=False)
        if _INI_REFERENCE.fullmatch(word.text) or (flag and flag.text == "--ini")
    ]
    references += filter(None, [environment.get_variable("UWSGI_INI")])
    options = [option for word in references for option in iter_options(word.text, None, 0)]
    if any(_OTHER_FORMAT.fullmatch(word.text) for word in words):
        final_names = set()
    return [
        replace(option, uncertainty=option.uncertainty or uncertainties.get(option.name, ""))
        for option in options
    ], final_names


def iter_daemon_commands(options: Sequence[Entry]) -> Iterator[Entry]:
    """The commands that uWSGI's master process runs beside the workers."""
    for option in options:
        if option.name == "attach-daemon":
            yield option
        elif option.name == "smart-attach-daemon":  # the first word is a pidfile
            yield replace(option, text=option.text.partition(" ")[2])
