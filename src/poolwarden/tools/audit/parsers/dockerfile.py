"""The environment, command and files of the image that a Dockerfile builds."""

import io
import json
import os
import posixpath
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dockerfile_parse import DockerfileParser  # type: ignore[import-untyped]
from dockerfile_parse.util import extract_key_values  # type: ignore[import-untyped]

from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.environment import Environment
from poolwarden.tools.audit.file_access import read_file
from poolwarden.tools.audit.parsers.image_files import (
    MAX_FILES,
    FileMap,
    apply_script,
    copy_files,
    expand_directory,
    expand_text,
    get_destination,
)
from poolwarden.tools.audit.settings import Location
from poolwarden.tools.audit.source_tree import normalize_path
from poolwarden.tools.common.errors import InputError

BASE_IMAGE_VARIABLE = "<base image>"
"""Holds the name of a base image whose start scripts are modelled."""
_MAX_LENGTH = 200_000
_MAX_INSTRUCTIONS = 1000
_MAX_STAGES = 100
_SERVER_IMAGE = re.compile(r"(?:.*/)?tiangolo/((?:uvicorn|meinheld)-gunicorn|uwsgi-nginx)\b.*")
_PLATFORM_ARGUMENT = re.compile(r"(?:TARGET|BUILD)(?:PLATFORM|OS|ARCH|VARIANT)")
_HERE_DOCUMENT = re.compile(r"""(?<!\S)<<-? *["']?([A-Za-z_][\w.-]*)""")
_OPTIONS = re.compile(r"^(?:--\S+\s+)*")
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"', re.DOTALL)


@dataclass(frozen=True)
class Image:
    base_image: str = ""
    variables: tuple[Entry, ...] = ()
    entrypoint: tuple[Entry, ...] = ()
    command: tuple[Entry, ...] = ()
    working_directory: str = "/"
    files: FileMap = field(default_factory=dict)
    """The source of each path in the image."""
    installs_python: bool = False
    parent_stage: str = ""
    is_command_inherited: bool = True
    copied_stages: frozenset[str] = frozenset()
    """The stages that this one, or one that it extends, names in `COPY --from`."""

    @property
    def copies(self) -> dict[str, Path]:
        """The entries of `files` that come from the source tree, and are not generated."""
        return {name: source for name, source in self.files.items() if isinstance(source, Path)}


type BaseImageReader = Callable[[str], Image | None]
"""Returns the image with a given name, if the repository builds it."""


def read_dockerfile(
    path: Path,
    context: Path,
    target: str = "",
    build_arguments: Iterable[Entry] = (),
    read_base_image: BaseImageReader = lambda _: None,
) -> Image:
    """The stage named `target`, or the last one."""
    stages = read_stages(path, context, build_arguments, read_base_image)
    return stages.get(target.lower(), next(reversed(stages.values())))


def read_stages(
    path: Path,
    context: Path,
    build_arguments: Iterable[Entry] = (),
    read_base_image: BaseImageReader = lambda _: None,
) -> dict[str, Image]:
    """By name, or by index for a stage with no name."""
    if len(text := read_file(path)) > _MAX_LENGTH:
        raise InputError(f"{path}: the Dockerfile has over {_MAX_LENGTH:,} characters")
    lines = text.split("\n")
    documents = _extract_here_documents(lines)
    # The parser ends a continued instruction at a blank line, though Docker does not.
    text = re.sub(r"(?m)^[ \t]*$", "#", "\n".join(lines))
    parser = DockerfileParser(fileobj=io.BytesIO(text.encode()), env_replace=False)
    arguments = Environment(overrides={entry.name: entry for entry in build_arguments})
    stages: dict[str, Image] = {}
    stage_name = None
    empty_arguments: list[Entry] = []
    for instruction in _list_instructions(parser, path):
        keyword = instruction["instruction"]
        first_line, last_line = instruction["startline"], instruction["endline"] + 1
        value = Entry(keyword, instruction["value"], Location(str(path), first_line + 1))
        if keyword == "FROM":
            words = [
                w for w in arguments.interpolate_entry(value).text.split() if not w.startswith("--")
            ]
            base_image = words[0].lower() if words else ""
            stage_name = words[2].lower() if len(words) > 2 else str(len(stages))
            parent = stages.get(base_image)
            if parent is None and (parent := read_base_image(base_image)):
                parent = replace(parent, copied_stages=frozenset())
            parent = parent or _create_base_image(base_image, value.location)
            empty_arguments = []
            stages[stage_name] = replace(parent, parent_stage=base_image, is_command_inherited=True)
        elif keyword == "ARG" and "=" in value.text:
            arguments = arguments.add_variables(_parse_assignments(value, arguments))
        elif keyword == "ARG":
            names = (name for name in value.text.split() if not _PLATFORM_ARGUMENT.fullmatch(name))
            empty_arguments += [Entry(name, "", value.location) for name in names]
        elif stage_name is not None:
            image, scope = stages[stage_name], arguments.add_defaults(empty_arguments)
            if keyword == "COPY" and "--from=" in value.text:
                text = scope.add_variables(image.variables).interpolate_entry(value).text
                stages[stage_name] = _copy_from_stage(image, stages, text, value.location)
            elif keyword in ("RUN", "COPY", "ADD"):
                text = "\n".join(documents.get(last_line, ()))
                body = Entry("", text, Location(str(path), last_line + 1))
                scope = scope.add_variables(image.variables)
                stages[stage_name] = _add_files(image, value, body, context, scope)
            else:
                own_lines = lines[first_line:last_line]
                stages[stage_name] = _apply_instruction(image, value, own_lines, scope)
    if stage_name is None:
        raise InputError(f"{path}: the Dockerfile has no FROM instruction")
    return stages


def _list_instructions(parser: DockerfileParser, path: Path) -> list[dict[str, Any]]:
    instructions = [item for item in parser.structure if item["instruction"] != "COMMENT"]
    stage_count = sum(item["instruction"] == "FROM" for item in instructions)
    if len(instructions) > _MAX_INSTRUCTIONS or stage_count > _MAX_STAGES:
        raise InputError(
            f"{path}: the Dockerfile has over {_MAX_INSTRUCTIONS:,} instructions "
            f"or {_MAX_STAGES} stages"
        )
    return instructions


def _create_base_image(name: str, location: Location) -> Image:
    match = _SERVER_IMAGE.fullmatch(name)
    if match is None:
        return Image(name)
    variables = {BASE_IMAGE_VARIABLE: match[1]}
    if match[1] == "uwsgi-nginx":
        variables |= {"UWSGI_INI": "/app/uwsgi.ini", "UWSGI_PROCESSES": "16"}
    entrypoint = () if "uvicorn" in match[1] else (Entry("ENTRYPOINT", "/entrypoint.sh", location),)
    return Image(
        name,
        tuple(Entry(key, text, location) for key, text in variables.items()),
        entrypoint,
        (Entry("CMD", "/start.sh", location),),
        "/app",
        installs_python=True,
    )


def _copy_from_stage(
    image: Image, stages: dict[str, Image], text: str, location: Location
) -> Image:
    """Add the source tree's files among those that `COPY --from` takes from one of `stages`."""
    reference = "".join(re.findall(r"--from=(\S+)", text)[:1]).lower()
    stage_name = {str(index): name for index, name in enumerate(stages)}.get(reference, reference)
    if (origin := stages.get(stage_name)) is None:
        return image
    sources, destination = _split_copy_operands(image, text)
    copies: FileMap = {}
    for source in sources:
        copies |= copy_files(origin.files, posixpath.join("/", source), destination)
        if len(image.files | copies) > MAX_FILES:  # a stage that copies itself doubles its paths
            raise InputError(f"{location}: the stage has over {MAX_FILES:,} copied paths")
    copied_stages = image.copied_stages | {stage_name}
    has_python = image.installs_python or bool(
        origin.installs_python and re.search("python|venv", text)
    )
    return replace(
        image, files=image.files | copies, copied_stages=copied_stages, installs_python=has_python
    )


def _split_copy_operands(image: Image, text: str) -> tuple[list[str], str]:
    """The sources and the absolute destination."""
    text = _OPTIONS.sub("", text)
    *sources, destination = _parse_json_array(text) or text.split() or [""]
    return sources, posixpath.join(image.working_directory, destination)


def _extract_here_documents(lines: list[str]) -> dict[int, list[str]]:
    """Comment out the here-documents in `lines`, which the parser would read as instructions.

    Return their lines, with the delimiters, by the index of the first one.
    """
    last_indexes = {line.strip(): index for index, line in enumerate(lines)}
    documents: dict[int, list[str]] = {}
    delimiters: list[str] = []
    is_continued, start = False, 0
    for index, line in enumerate(lines):
        if delimiters and not is_continued:
            documents.setdefault(start, []).append(line)
            lines[index] = "#"
            delimiters = delimiters[line.strip() == delimiters[0] :]
        elif line.strip()[:1] not in "#":
            names = _HERE_DOCUMENT.findall(line)
            delimiters += [name for name in names if last_indexes.get(name, 0) > index]
            is_continued, start = line.rstrip().endswith("\\"), index + 1
    return documents


def _add_files(
    image: Image, value: Entry, documents: Entry, context: Path, scope: Environment
) -> Image:
    """Apply RUN, COPY or ADD. `documents` holds the here-documents that follow it."""
    if value.name == "RUN":
        script = replace(value, text=_OPTIONS.sub("", value.text))
        if re.match(r"(?:\S*sh (?:-\w+ )*)?<<\S+(?: \S*sh)?$", script.text):
            script = documents
        elif documents.text:
            location = documents.location._replace(line=documents.location.line - 1)
            script = Entry("", f"{script.text}\n{documents.text}\n", location)
        has_python = re.search(
            r"python(?!3?-certbot)|\bpip3?\b|\buv\b|poetry", value.text + documents.text
        )
        return replace(
            image,
            installs_python=image.installs_python or bool(has_python),
            files=apply_script(image.files, script, image.working_directory, scope),
        )
    sources, destination = _split_copy_operands(image, scope.interpolate_entry(value).text)
    copies = dict(image.files)
    # Docker confines a source to the context, by removing any leading `/` and `../`.
    for source in (re.sub(r"^(?:\.\./|/)+", "", source) for source in sources):
        if match := _HERE_DOCUMENT.match(source):
            text = re.split(rf"(?m)^\s?{re.escape(match[1])}$", documents.text)[0]
            file = replace(documents, text=text)
            name = get_destination(destination, match[1], is_directory=False)
            copies[name] = file if source[-1] in "'\"" else expand_text(file, scope)
            location = _get_location(documents, documents.text, len(text) + len(match[1]) + 1)
            remainder = documents.text[len(text) :].partition("\n")[2]
            documents = replace(documents, text=remainder, location=location)
            continue
        is_glob = "*" in source and "**" not in source
        for path in (is_glob and sorted(context.glob(source))) or [context / source]:
            name = get_destination(destination, path.name, is_directory=os.path.isdir(path))
            copies = expand_directory(copies, name)  # directories with one destination are merged
            copies[name] = normalize_path(path)
    return replace(image, files=copies)


def _apply_instruction(
    image: Image, value: Entry, lines: list[str], arguments: Environment
) -> Image:
    """`lines` are the instruction's own, which locate each part of a continued `value`."""
    # Docker drops the comments and blank lines inside an instruction.
    source = "\n".join(" \\" if line.strip()[:1] in "#" else line.rstrip() for line in lines)
    scope = arguments.add_variables(image.variables)
    match value.name:
        case "ENV":
            variables = [
                replace(entry, location=_get_location(value, source, match.start()))
                if entry.location == value.location
                and (match := re.search(rf"(?<!\S){re.escape(entry.name)}=", source))
                else entry
                for entry in _parse_assignments(value, scope)
            ]
            return replace(image, variables=(*image.variables, *variables))
        case "CMD":
            return replace(image, command=_parse_command(value, source), is_command_inherited=False)
        case "ENTRYPOINT":
            command = () if image.is_command_inherited else image.command  # as Docker does
            return replace(image, entrypoint=_parse_command(value, source), command=command)
        case "WORKDIR":
            directory = posixpath.join(image.working_directory, scope.interpolate_entry(value).text)
            return replace(image, working_directory=directory)
    return image


def _parse_assignments(value: Entry, scope: Environment) -> list[Entry]:
    if value.text.count("=") > _MAX_INSTRUCTIONS:
        raise InputError(f"{value.location}: {value.name} has over {_MAX_INSTRUCTIONS:,} variables")
    try:
        pairs = extract_key_values(False, {}, {}, value.text)
    except IndexError, ValueError:
        raise InputError(f"{value.location}: {value.name} is not a list of NAME=value") from None
    return [
        scope.interpolate_entry(Entry(name, text, value.location, "", True)) for name, text in pairs
    ]


def _get_location(value: Entry, source: str, offset: int) -> Location:
    return value.location._replace(line=value.location.line + source.count("\n", 0, offset))


def _parse_command(value: Entry, source: str) -> tuple[Entry, ...]:
    """A script keeps its line continuations, which the shell also accepts."""
    texts = _parse_json_array(value.text)
    if texts is None:
        script = source.lstrip()[len(value.name) :]
        return tuple(replace(value, text=text) for text in ("sh", "-c", script))
    words = [replace(value, text=text) for text in texts]
    literals = list(_JSON_STRING.finditer(source))
    for index, literal in enumerate(literals if len(literals) == len(words) else ()):
        text = texts[index]
        if index and re.fullmatch(r"-[a-z]*c", texts[index - 1]):
            continued = literal[0].replace("\\\n", r"\\\n")
            text = (_parse_json_array(f"[{continued}]") or [text])[0]
        location = _get_location(value, source, literal.start())
        words[index] = replace(value, text=text, location=location)
    return tuple(words)


def _parse_json_array(text: str) -> list[str] | None:
    """None for the shell form, which is any text that is not a JSON array."""
    try:
        words = json.loads(text)
    except ValueError:
        return None
    if not isinstance(words, list):
        return None
    # A JSON escape can give a null character or a lone surrogate, which no path or parser accepts.
    return [re.sub(r"[\0\ud800-\udfff]", "?", str(word)) for word in words]
