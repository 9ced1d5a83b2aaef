"""Runs the simple commands of a script: builtins, functions, sourced files and programs."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tree_sitter import Node

from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.environment import Environment
from poolwarden.tools.audit.parsers.shell_syntax import (
    find_child,
    get_last_command,
    get_text,
    is_literal_document,
    parse_script,
)
from poolwarden.tools.audit.processes.shell_conditions import (
    INTEGER,
)
from poolwarden.tools.audit.processes.shell_paths import (
    STATUSES,
    Host,
    Job,
    Status,
)
from poolwarden.tools.audit.processes.shell_tests import ConditionEvaluator, create_operand
from poolwarden.tools.audit.targets import UNRESOLVED
from poolwarden.tools.common.errors import InputError

_MAX_CALL_DEPTH = 16
PREDICATES = ("grep", "egrep", "command", "which", "type", "hash", "pgrep", "getent", "id", "cmp")
_INPUT_SHELL = re.compile(r"(?:.*/)?(?:(?:ba|da|a|z)?sh|su|runuser)")
_DOCUMENT_EXPANSION = re.compile(r"\\([$`\\])|\$(?:[@*]|\{[@*]\})")


class CommandRunner(ConditionEvaluator, ABC):
    def __init__(
        self,
        source: Entry,
        arguments: Sequence[Entry],
        environment: Environment,
        host: Host,
        job: Job | None,
    ) -> None:
        """`arguments` start with `$0`."""
        super().__init__(source, arguments, environment, host)
        self._job = job
        self._initial_texts = [word.text for word in arguments]
        self._functions: dict[str, tuple[Node, Entry]] = {}
        self._inputs: dict[Node, Entry] = {}
        """The here-document that each command reads."""
        self._shadowed_variables: dict[str, Entry | None] = {}
        self._call_depth = 0

    @abstractmethod
    def _run_block(self, nodes: Sequence[Node]) -> Status: ...

    @abstractmethod
    def _run_statement(self, node: Node) -> Status: ...

    def _redirect_input(self, statement: Node, document: Node) -> Node | None:
        """Record a here-document as its command's input. Return any pipeline that `cat` feeds."""
        command, pipeline = get_last_command(statement), find_child(document, "pipeline")
        if get_text(statement.children[0]) != "cat":
            pipeline = None
        if body := find_child(document, "heredoc_body"):
            text = get_text(body)
            if not is_literal_document(document):
                # The child shell expands the variables, but it parses the arguments again.
                joined = " ".join(word.text for word in self.arguments)
                text = _DOCUMENT_EXPANSION.sub(lambda match: match[1] or joined, text)
            reader = get_last_command(pipeline) if pipeline else command
            self._inputs[reader] = Entry("", text, self.get_location(body))
        return pipeline

    def _run_declaration(self, node: Node) -> None:
        for child in node.named_children:
            if node.children[0].type == "local":
                name = get_text(child.child_by_field_name("name") or child)
                self._shadowed_variables.setdefault(name, self.environment.variables.get(name))
            if child.type == "variable_assignment":
                self._run_statement(child)
            elif child.type == "command_substitution":  # such as `export $(xargs <.env)`
                for name in re.findall(r"[\w./-]*+", get_text(child)):
                    if ".env" in name:
                        words = [Entry("", t, self.get_location(child)) for t in (".", name)]
                        self._source_file(words)
            elif assignment := re.fullmatch(r"(\w+)=(.*)", (word := self.expand_word(child)).text):
                self.set_variable(assignment[1], replace(word, text=assignment[2]))

    def _restore_variables(self, values: dict[str, Entry | None]) -> None:
        """A value of None unsets the variable."""
        merged = {**self.environment.variables, **values}
        variables = {name: entry for name, entry in merged.items() if entry}
        self.environment = replace(self.environment, variables=variables)

    def _run_command(self, node: Node) -> Status:
        words = self.expand_command(node)
        assignments = [c for c in node.named_children if c.type == "variable_assignment"]
        if not words:
            return Status.EXTERNAL
        name, texts = words[0].text, [word.text for word in words]
        if name in self._functions or name == "eval":
            self._run_block(assignments)
        if name in self._functions:
            return self._call_function(name, words[1:])
        if (status := self._run_builtin(words)) is not None:
            return status
        if name == "exec" and texts[-len(self._initial_texts) :] == self._initial_texts:
            # The script restarts itself, usually as another user, and then skips this branch.
            return Status.EXTERNAL
        environment = self.environment.add_variables(map(self.read_assignment, assignments))
        if (script := self._inputs.get(node)) and any(map(_INPUT_SHELL.fullmatch, texts)):
            words += [replace(script, text="-c"), script, self.script_name, *self.arguments]
        self._host.resolve_command(words, environment, self._job)
        if name == "exec" and len(words) > 1:
            return Status.JUMP
        return Status.UNDECIDED if name in PREDICATES else Status.EXTERNAL

    def _run_builtin(self, words: list[Entry]) -> Status | None:
        """None for any other command."""
        first, *arguments = words
        unknown = replace(first, text=UNRESOLVED, uncertainty="it is read at run time")
        match [word.text for word in words]:
            case ["true" | ":" | "false", *_]:
                return STATUSES[first.text != "false"]
            case ["exit", *_]:
                return Status.JUMP
            case ["return" | "break" | "continue" as keyword, *codes]:
                status = Status.UNDECIDED
                if codes and INTEGER.fullmatch(codes[0]) and not arguments[0].uncertainty:
                    status = STATUSES[int(codes[0]) == 0]
                if keyword not in self._jumps:
                    return status
                self._jumps[keyword].append(self._get_state(status))
                return Status.JUMP
            case ["test", *_]:
                operands = list(map(create_operand, arguments))
                return self._test_operands(operands, is_extended=False)
            case ["shift", *counts]:
                count = int(counts[0]) if counts and INTEGER.fullmatch(counts[0]) else 1
                if not 0 <= count <= len(self.arguments):
                    return Status.FAILURE
                self.arguments = self.arguments[count:]
            case ["set", "--", *_]:
                self.arguments = arguments[1:]
            case ["getopts", *_] if not any(w.text.startswith("-") for w in self.arguments[:1]):
                self.set_variable("OPTIND", replace(first, text="1"))
                return Status.FAILURE
            case ["read" | "getopts" | "mapfile", *names]:
                for name in (*filter(str.isidentifier, names), "OPTARG", "OPTIND"):
                    self.set_variable(name, unknown)
                return Status.UNDECIDED
            case ["eval", *texts] if texts:
                origin = min(arguments, key=lambda word: not word.uncertainty)
                script = replace(arguments[0], text=" ".join(texts), uncertainty=origin.uncertainty)
                return self._run_source(parse_script(script.text), script)
            case ["." | "source", _, *_]:
                return self._source_file(words)
            case _:
                return None
        return Status.SUCCESS

    def _source_file(self, words: list[Entry]) -> Status:
        if source := self._host.read_file(words[1].text):
            source = replace(source, name=words[1].text)
            action = partial(self._run_source, parse_script(source.text), source)
            return self._run_to_target("return", action)
        self.environment = self._host.resolve_command(words, self.environment, self._job)
        return Status.EXTERNAL

    def _run_source(self, node: Node, source: Entry) -> Status:
        if self._call_depth > _MAX_CALL_DEPTH:
            raise InputError(
                f"{source.location}: the calls are nested over {_MAX_CALL_DEPTH} levels deep"
            )
        outer, self.source = self.source, source
        self._call_depth += 1
        status = self._run_statement(node)
        self._call_depth -= 1
        self.source = outer
        return status

    def _call_function(self, name: str, arguments: list[Entry]) -> Status:
        # A recursive call finds a function that does nothing.
        body, source = function = self._functions[name]
        self._functions[name] = (parse_script("_=$(:)"), source)
        outer = self.arguments, self._shadowed_variables
        self.arguments, self._shadowed_variables = arguments, {}
        status = self._run_to_target("return", partial(self._run_source, body, source))
        self._restore_variables(self._shadowed_variables)
        self.arguments, self._shadowed_variables = outer
        self._functions[name] = function
        return status
