"""The files that a Dockerfile's instructions copy, link or write."""

import os
import posixpath
import re
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from tree_sitter import Node

from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.environment import Environment
from poolwarden.tools.audit.file_access import can_access
from poolwarden.tools.audit.parsers.shell_syntax import (
    find_child,
    get_last_command,
    get_text,
    is_literal_document,
    parse_script,
)
from poolwarden.tools.audit.settings import Location
from poolwarden.tools.audit.source_tree import normalize_path
from poolwarden.tools.audit.targets import UNRESOLVED
from poolwarden.tools.common.errors import InputError

type FileMap = dict[str, Path | Entry]
"""By container path: a file or directory of the source tree, or a generated file's text."""

_FILE_COMMAND = re.compile(r"\b(?:cp|ln|mv|install -[mD]\w*|tee|touch) |>")
_SYSTEM_PATH = re.compile(r"/(?:dev|proc|etc/apt|etc/apk)/")
MAX_FILES = 2000
_MAX_LENGTH = 100_000


def find_source(files: FileMap, name: str) -> Path | Entry | None:
    """The source of the file or directory at the absolute path `name`."""
    path = PurePosixPath(name)
    for destination, source in reversed(files.items()):
        if isinstance(source, Entry):
            if destination == name:
                return source
        elif path.is_relative_to(destination) and os.path.exists(
            file := source / path.relative_to(destination)
        ):
            return normalize_path(file)
    return None


def get_destination(destination: str, name: str, *, is_directory: bool) -> str:
    """Where a copy of `name` is created. A directory's contents go to `destination` itself."""
    if destination.endswith(("/", "/.", "/bin")) and not is_directory:
        destination = posixpath.join(destination, posixpath.basename(name))
    return posixpath.normpath(destination)


def copy_files(files: FileMap, name: str, destination: str) -> FileMap:
    """The entries that a copy of `name`, an absolute path in `files`, adds at `destination`."""
    path = PurePosixPath(posixpath.normpath(name.removesuffix("/*") or "/"))
    copies: FileMap = {}
    if source := find_source(files, str(path)):
        is_directory = isinstance(source, Path) and os.path.isdir(source)
        copies[get_destination(destination, path.name, is_directory=is_directory)] = source
    for child, source in files.items():
        if child != str(path) and PurePosixPath(child).is_relative_to(path):
            copies[str(destination / PurePosixPath(child).relative_to(path))] = source
    return copies


def expand_directory(files: FileMap, name: str) -> FileMap:
    """`files`, with the directory at `name`, if there is one, replaced by its children."""
    directory = files.get(name)
    if not (isinstance(directory, Path) and can_access(directory) and os.path.isdir(directory)):
        return files
    children = {posixpath.join(name, child.name): child for child in sorted(directory.iterdir())}
    if len(files) + len(children) > MAX_FILES:
        raise InputError(f"{directory}: merging it gives an image over {MAX_FILES:,} copied paths")
    expanded: FileMap = {}
    for destination, source in files.items():
        for key, value in children.items() if destination == name else [(destination, source)]:
            expanded.pop(key, None)  # the last entry takes precedence
            expanded[key] = value
    return expanded


def expand_text(source: Entry, variables: Environment) -> Entry:
    """Expand a double-quoted string or an unquoted here-document at build time."""
    text = re.sub(r"\\([$\"`\\])", lambda match: match[1].replace("$", "$$"), source.text)
    expanded = variables.interpolate_entry(replace(source, text=text))
    return replace(expanded, location=source.location)


def apply_script(files: FileMap, script: Entry, directory: str, variables: Environment) -> FileMap:
    """`files` after a RUN instruction's `script`, which starts in `directory`."""
    if not _FILE_COMMAND.search(script.text):
        return files
    step = _BuildStep(dict(files), script, directory, variables)
    step.run_statement(parse_script(script.text))
    return step.files


@dataclass
class _BuildStep:
    files: FileMap
    script: Entry
    directory: str
    variables: Environment

    def run_statement(self, root: Node) -> None:
        # Iterative, because a chain of `&&` is nested as deeply as it is long.
        pending = [(root, False)]
        while pending and len(self.files) < MAX_FILES:
            node, is_visited = pending.pop()
            if node.type == "command":
                self._run_command(self._expand_words(node))
            elif is_visited:
                self._write_output(node)
            else:
                pending += [(node, True)] if node.type == "redirected_statement" else []
                pending += [(child, False) for child in reversed(node.named_children)]

    def _get_path(self, name: str) -> str:
        return posixpath.normpath(posixpath.join(self.directory, name))

    def _create_entry(self, node: Node, text: str) -> Entry:
        path, line = self.script.location
        return Entry("", text, Location(path, line + node.start_point.row))

    def _expand_word(self, node: Node) -> str:
        text = get_text(node)
        if node.type == "concatenation":
            return "".join(map(self._expand_word, node.children))
        if node.type in ("raw_string", "ansi_c_string"):
            return text.removeprefix("$")[1:-1]
        text = text[1:-1] if node.type == "string" else text
        return expand_text(self._create_entry(node, text), self.variables).text

    def _expand_words(self, command: Node) -> list[str]:
        arguments = map(self._expand_word, command.children_by_field_name("argument"))
        return [get_text(command.child_by_field_name("name")), *arguments]

    def _add_files(self, files: FileMap) -> None:
        for name, source in files.items():
            if not _SYSTEM_PATH.match(name):
                self.files.pop(name, None)  # the last entry takes precedence
                self.files[name] = source

    def _run_command(self, words: list[str]) -> None:
        match [word for word in words if not word.startswith("-")]:
            case ["cd", name]:
                self.directory = self._get_path(name)
            case ["touch", *names]:
                paths = (p for p in map(self._get_path, names) if not find_source(self.files, p))
                self._add_files(dict.fromkeys(paths, replace(self.script, text="")))
            case ["cp" | "mv" | "ln" | "install" as program, *names, target]:
                is_symbolic = program == "ln" and any(re.match(r"-[a-z]*s|--sym", w) for w in words)
                path = self._get_path(target)
                existing = find_source(self.files, path)
                is_directory = target.endswith(("/", "/bin")) or (
                    isinstance(existing, Path) and os.path.isdir(existing)
                )
                for name in names:
                    base_name = posixpath.basename(name.rstrip("/")).replace("*", ".")
                    destination = posixpath.join(path, base_name) if is_directory else path
                    # A symbolic link's target is relative to the link's own directory.
                    base = posixpath.dirname(destination) if is_symbolic else self.directory
                    self._add_files(copy_files(self.files, posixpath.join(base, name), destination))

    def _write_output(self, statement: Node) -> None:
        command, document = get_last_command(statement), find_child(statement, "heredoc_redirect")
        words = self._expand_words(command)
        targets = [("-a" in words, words[-1])] if words[0] == "tee" and words[1:] else []
        for redirect in (*statement.children, *(document.children if document else ())):
            if redirect.type == "file_redirect" and redirect.children[0].type in (">", ">>"):
                name = self._expand_word(redirect.children[-1])
                targets.append((redirect.children[0].type == ">>", name))
        body = find_child(document, "heredoc_body")
        if document and body and words[0] in ("cat", "tee"):
            output = self._create_entry(body, get_text(body))
            if not is_literal_document(document):
                output = expand_text(output, self.variables)
        else:
            commands = command.named_children if command.type != "command" else [command]
            texts = (_format_output(self._expand_words(c)) for c in commands)
            output = self._create_entry(command, "".join(texts))
        for is_append, name in targets if output.text else ():
            previous = find_source(self.files, self._get_path(name)) if is_append else None
            if not isinstance(previous, Path):
                text = (previous.text if previous else "") + output.text
                reason = "it is set at build time" if UNRESOLVED in text else ""
                entry = replace(previous or output, text=text[:_MAX_LENGTH], uncertainty=reason)
                self._add_files({self._get_path(name): entry})


def _format_output(words: list[str]) -> str:
    """What `echo` or `printf` prints, or "" for any other command."""
    match words:
        case ["echo", "-e", *texts] | ["echo", *texts]:
            text = " ".join(texts) + "\n"
        case ["printf", "%s\\n", *texts]:
            return "".join(f"{text}\n" for text in texts)
        case ["printf", text]:
            pass
        case _:
            return ""
    return text.replace("\\n", "\n").replace("\\t", "\t")
