"""An abstract interpreter for entry scripts. It finds their commands, and runs none."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from tree_sitter import Node

from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.environment import is_assumed
from poolwarden.tools.audit.parsers.shell_syntax import (
    find_child,
    get_text,
    group_adjacent,
    parse_script,
)
from poolwarden.tools.audit.processes.branches import Assumption
from poolwarden.tools.audit.processes.shell_commands import PREDICATES, CommandRunner
from poolwarden.tools.audit.processes.shell_conditions import (
    INTEGER,
    combine_truths,
    match_glob,
)
from poolwarden.tools.audit.processes.shell_paths import (
    ASSUMED_STATUSES,
    ASSUMED_TRUTHS,
    STATUSES,
    TRUTHS,
    Action,
    Job,
    Status,
)
from poolwarden.tools.audit.processes.shell_words import MAX_ITERATIONS
from poolwarden.tools.audit.settings import Setting
from poolwarden.tools.audit.targets import UNRESOLVED
from poolwarden.tools.common.errors import InputError

_MAX_STEPS = 20_000
_JUMP = re.compile(r"(?:\{[^{}]*)?\b(?:exit|return|break|continue)\b")


class Shell(CommandRunner):
    _loop_copies: Setting | None = None
    """Set in a loop whose iteration count is uncertain."""
    _job_count = _step_count = 0

    def run_script(self) -> None:
        self._run_subshell(partial(self._run_statement, parse_script(self.source.text)))

    def _run_block(self, nodes: Sequence[Node]) -> Status:
        status = Status.SUCCESS
        for node in nodes:
            if not node.is_named or node.type == "comment" or node.type.endswith("_redirect"):
                continue
            if node.next_sibling and node.next_sibling.type == "&":
                self._job_count += 1
                job = self._job
                parent = job or Job()
                self._job = Job(self._loop_copies or parent.copies, parent.name)
                status = self._run_subshell(partial(self._run_statement, node))
                self._job = job
            elif (status := self._run_statement(node)) is Status.JUMP:
                break
        return status

    def _run_statement(self, node: Node) -> Status:
        self._step_count += 1
        if self._step_count > _MAX_STEPS:
            raise InputError(
                f"{self.source.location}: the script runs over {_MAX_STEPS:,} statements"
            )
        children = node.named_children
        match node.type:
            case "command":
                return self._run_command(node)
            case "variable_assignment":
                self.environment = self.environment.add_variables([self.read_assignment(node)])
                return Status.EXTERNAL if re.search(r"\$\(|`", get_text(node)) else Status.SUCCESS
            case "declaration_command":
                self._run_declaration(node)
            case "unset_command":
                self._restore_variables(dict.fromkeys(map(get_text, children)))
            case "function_definition":
                name, body = map(node.child_by_field_name, ("name", "body"))
                self._functions[get_text(name)] = (body or node.children[-1], self.source)
            case "if_statement":
                return self._run_conditional(node.children)
            case "case_statement" if children:
                return self._run_case(node)
            case "list" if len(operands := [c for c in children if c.type != "comment"]) == 2:
                return self._run_list(*operands, is_conjunction=node.children[1].type == "&&")
            case "negated_command":
                if (status := self._run_block(children)) in ASSUMED_TRUTHS:
                    return ASSUMED_STATUSES[not ASSUMED_TRUTHS[status]]
                truth = TRUTHS.get(status)
                return STATUSES[None if truth is None else not truth]
            case "test_command" | "compound_statement" if node.children[0].type == "((":
                return self._test_arithmetic(children)
            case "test_command":
                is_extended = node.children[0].type == "[["
                tokens = self._iter_operands(node.children[1:-1], is_extended=is_extended)
                return self._test_operands(list(tokens), is_extended=is_extended)
            case "while_statement" | "for_statement" | "c_style_for_statement":
                return self._run_to_target("break", partial(self._run_loop, node))
            case "subshell":
                return self._run_subshell(partial(self._run_block, children))
            case "pipeline":
                for child in children:
                    self._run_subshell(partial(self._run_statement, child))
                is_predicate = get_text(children[-1]).partition(" ")[0] in PREDICATES
                return Status.UNDECIDED if is_predicate else Status.EXTERNAL
            case "redirected_statement":  # the redirection itself may fail
                if (document := find_child(node, "heredoc_redirect")) and (
                    pipeline := self._redirect_input(node, document)
                ):
                    return self._run_statement(pipeline)
                status = self._run_block(children)
                is_probe = status is Status.SUCCESS and children[0].type == "command"
                return Status.EXTERNAL if is_probe or len(children) == 1 else status
            case "ERROR":
                status = self._run_block(children)
                return status if status is Status.JUMP else Status.UNDECIDED
            case _:
                return self._run_block(children)
        return Status.SUCCESS

    def _run_list(self, left: Node, right: Node, *, is_conjunction: bool) -> Status:
        status, run_right = self._run_statement(left), partial(self._run_statement, right)
        if status is Status.JUMP:
            return status
        if not is_conjunction:
            return self._choose_arm(status, lambda: Status.SUCCESS, run_right)
        if status is Status.EXTERNAL and not _JUMP.match(get_text(right)):
            status = run_right()
            return Status.EXTERNAL if status is Status.SUCCESS else status
        return self._choose_arm(status, run_right, lambda: Status.FAILURE)

    def _run_conditional(self, children: Sequence[Node]) -> Status:
        """`children` are those of an `if` or `elif`, with any clauses that follow it."""
        types = [child.type for child in children]
        if "then" not in types:
            return self._run_block(children)
        split = types.index("then")
        end = next((i for i, kind in enumerate(types) if kind.endswith("_clause")), len(children))
        if (status := self._run_block(children[:split])) is Status.JUMP:
            return status
        clauses = children[end:]
        return self._choose_arm(
            status,
            partial(self._run_block, children[split + 1 : end]),
            partial(self._run_conditional, [*clauses[0].children, *clauses[1:]] if clauses else []),
        )

    def _run_case(self, node: Node) -> Status:
        subject = self.expand_word(node.named_children[0])
        text = None if subject.uncertainty else subject.text
        arms: list[Action] = []
        assumed_truths: list[bool | None] = []
        for item in (child for child in node.named_children if child.type == "case_item"):
            patterns = item.children_by_field_name("value")
            globs = list(map(self.expand_pattern, group_adjacent(patterns)))
            matches = (match_glob(text, glob) for glob in globs)
            if (truth := combine_truths(matches, deciding=True)) is not False:
                body = [child for child in item.named_children if child not in patterns]
                arms.append(partial(self._run_block, body))
                matches = (match_glob(subject.text, glob) for glob in globs)
                assumed_truths.append(combine_truths(matches, deciding=True))
            if truth:
                break
        else:
            arms.append(lambda: Status.SUCCESS)
        index, truth = next(p for p in enumerate([*assumed_truths, True]) if p[1] is not False)
        is_decided = truth and is_assumed(subject)
        assumption = Assumption(index, subject.uncertainty) if is_decided else None
        return self._run_arms(arms, assumption) if len(arms) > 1 else arms[0]()

    def _run_loop(self, node: Node) -> Status:
        """Iterate while that is decided, and consumes an argument or a word, or starts a job."""
        body = node.child_by_field_name("body") or node.children[-1]
        run_body = partial(self._run_to_target, "continue", partial(self._run_statement, body))
        words = self._expand_loop_words(node)
        has_names = not all(INTEGER.fullmatch(word.text) for word in words)
        reason = "it is the iteration count of a loop"
        unknown = Setting.create_unknown("processes", self.get_location(node), reason)
        outer_copies, status = self._loop_copies, Status.SUCCESS
        if any(UNRESOLVED in word.text for word in words):
            self._loop_copies = unknown
        elif uncertainty := next((word.uncertainty for word in words if word.uncertainty), ""):
            self._loop_copies = Setting("processes", 1, unknown.location, uncertainty=uncertainty)
        for index, truth in enumerate(self._iter_loop_conditions(node, words)):
            if truth is False:
                break
            before, job_count = self._get_state(status), self._job_count
            is_last = truth is None or index >= MAX_ITERATIONS
            # A loop that waits for its job restarts it, and does not multiply it.
            is_restart = bool(re.search(r"\bwait\b", get_text(body)))
            if is_last and not is_restart:
                self._loop_copies = unknown
            status = self._choose_arm(STATUSES[truth], run_body, lambda: Status.SUCCESS)
            if is_last or status is Status.JUMP:
                break
            starts_jobs = self._job_count > job_count and not is_restart
            if not (has_names or starts_jobs or self.arguments != before.arguments):
                # Further iterations repeat the same commands, but may change the same variables.
                self._merge_states([self._get_state(status), before])
                break
        self._loop_copies = outer_copies
        return status if status is Status.JUMP else Status.EXTERNAL

    def _expand_loop_words(self, node: Node) -> list[Entry]:
        if node.type != "for_statement":
            return []
        if all(child.type != "in" for child in node.children):
            return self.arguments
        words = []
        for value in node.children_by_field_name("value"):
            for field in self.expand_fields(value):
                if "*" not in field.text or value.type in ("string", "raw_string"):
                    words.append(field)
                elif 0 < len(names := self._host.match_files(field.text)) <= MAX_ITERATIONS:
                    words += [replace(field, text=name) for name in names]
                else:
                    reason = "it is a file name pattern"
                    words.append(replace(field, text=UNRESOLVED, uncertainty=reason))
        return words

    def _iter_loop_conditions(self, node: Node, words: Sequence[Entry]) -> Iterator[bool | None]:
        """Whether the loop runs another iteration."""
        get_nodes = node.children_by_field_name
        if node.type == "for_statement":
            for word in words:
                self.set_variable(get_text(node.child_by_field_name("variable")), word)
                yield None if UNRESOLVED in word.text else True
            return
        self._run_block(get_nodes("initializer"))
        while True:
            if node.type == "while_statement":
                truth = TRUTHS.get(self._run_block(get_nodes("condition")))
                yield None if truth is None else truth == (node.children[0].type == "while")
            else:
                yield TRUTHS.get(self._test_arithmetic(get_nodes("condition")))
                self._test_arithmetic(get_nodes("update"))
