"""The entry script interpreter, with bash as the oracle."""

import shutil
import subprocess
from pathlib import Path

import pytest

from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.environment import Environment
from poolwarden.tools.audit.processes.commands import CommandResolver
from poolwarden.tools.audit.settings import Diagnostics, Location
from poolwarden.tools.audit.source_tree import SourceTree

ARGUMENTS = ["init", "run", "--fast", "7"]
VARIABLES = {"MODE": "Staging", "N": "3", "EMPTY": "", "URL": "db.internal:5432"}
CONDITIONS = [
    '[ "$MODE" = x ] || [ "${N:-}" = 3 ]',
    '[ "$MODE" = x ] || [ "$N" = 4 ]',
    '[ -n "$N" ] && ! [ -z "$MODE" ]',
    '[ "$N" = 3 -a "$MODE" = x -o -z "$EMPTY" ]',
    '[ ! "$N" = 3 -o "$MODE" = x ]',
    "[ $UNSET == 'dev' ]",
    "[ $UNSET != 'dev' ]",
    "[ -z $UNSET ]",
    '[ "$#" -gt 0 ]',
    "[ $N -le 2 ]",
    '[ "${1#-}" != "$1" ]',
    '[ "${3:0:2}" = "--" ]',
    '[ "x$N" = "x3" ]',
    'test "$N" -eq 03',
    "[[ $MODE == Stag* ]]",
    '[[ $MODE == "Stag*" ]]',
    '[[ " $* " == *" run "* ]]',
    '[[ "${MODE,,}" = "staging" && ( $N -lt 2 || ! -n $EMPTY ) ]]',
    "[[ $1 =~ ^(init|web)$ ]]",
    "[[ $MODE =~ ^[0-9]+$ ]]",
    "[[ -v UNSET ]]",
    '[ -z "${UNSET+x}" ]',
    '[ "$(echo "$MODE" | tr "[:upper:]" "[:lower:]")" = staging ]',
    "(( N > 2 ))",
    "(( N % 3 ))",
    "false || { true; }",
]
SCRIPTS = [
    'c_init() { return; gunicorn no; }; c_run() { exec gunicorn "$@"; }\n'
    'while [ $# -ne 0 ]; do name="$1"; shift; "c_$name" "$@"; done',
    'while [[ $# -gt 0 ]]; do case "$1" in --fast) W=$2; shift 2;; *) shift;; esac; done\n'
    "gunicorn $W",
    'until [ "$1" = --fast ]; do shift; done; gunicorn "$@"',
    'for word in "${@:2}"; do if [[ $word == --* ]]; then continue; fi; gunicorn $word; done',
    "for word; do gunicorn $word; [ $word = run ] && break; done",
    "for i in $(seq 1 $N); do gunicorn a & done; wait",
    "for i in {1..2}; do gunicorn a & done; wait",
    "for ((i = 0; i < N; i++)); do gunicorn a & done; wait",
    "i=0; while [ $i -lt $N ]; do gunicorn a & i=$((i + 1)); done; wait",
    "f() { for ((i = 0; i < 9; i++)); do if true; then return 0; fi; done; exit 1; }\n"
    "f; gunicorn a",
    'f() { [ "$1" = a ]; }; f b || gunicorn b; f a && gunicorn a',
    "f() { return 1; }; if f; then gunicorn a; elif [ $N = 4 ]; then gunicorn b\n"
    "elif [ $N = 3 ]; then gunicorn c; else gunicorn d; fi",
    "W=1; f() { local W=2; gunicorn $W; }; f; (W=3); gunicorn $W",
    'OPTIONS="${@:2}"; COMMAND="gunicorn a"; COMMAND="${COMMAND} ${OPTIONS}"; eval $COMMAND',
    'gunicorn "${@:2:2}" ${URL%:*} ${URL##*.} ${#MODE} ${URL/db/x} ${UNSET:--w $N}',
    'L=(a b); L+=(c); gunicorn ${#L[@]} "${L[1]}" "${L[@]}"',
    'case "$MODE" in dev|"St"*) gunicorn a;; *) gunicorn b;; esac',
    'case "$MODE" in *"dev"*) gunicorn a;; *"tag"*) gunicorn b;; esac',
    'case "$3" in -*) gunicorn a;; esac',
    'unset N; gunicorn "${N:-9}" $(expr 2 + 3) $((4 > 3 ? 5 : 6))',
    '. "$(dirname "$0")/library.sh"; serve $LIMIT',
    'D="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"; source "$D/library.sh"; serve 1',
    'if [ -z "$DONE" ]; then export DONE=1; exec "$0" "$@"; fi; gunicorn $DONE',
    'if [ "$1" = init ]; then exec "$0" other; fi; gunicorn $1',
    'while getopts "w:" option; do :; done; shift $((OPTIND - 1)); gunicorn $1',
    "[ $N = 3 ] && W=1 || W=2; gunicorn $W",
]


def resolve_script(directory, script):
    files = {"run.sh": f"#!/bin/bash\n{script}", "library.sh": "LIMIT=4\nserve() { gunicorn $1; }"}
    for name, text in files.items():
        (directory / name).write_text(text)
        (directory / name).chmod(0o755)
    tree = SourceTree([directory], Diagnostics(), [])
    resolver = CommandResolver(tree, directory, None, {"/app": directory}, "/app")
    location = Location("test")
    variables = [Entry(name, text, location) for name, text in VARIABLES.items()]
    words = [Entry("", text, location) for text in ("./run.sh", *ARGUMENTS)]
    resolver.resolve_command(words, Environment().add_variables(variables), None)
    return resolver.commands


@pytest.mark.parametrize(
    "script", [*SCRIPTS, *(f"if {c}; then gunicorn yes; else gunicorn no; fi" for c in CONDITIONS)]
)
def test_commands_match_those_that_bash_runs(tmp_path, script):
    commands = resolve_script(tmp_path, script)
    stub = tmp_path / "gunicorn"
    stub.write_text('#!/bin/sh\nIFS="|"\necho "$*"')
    stub.chmod(0o755)
    bash = shutil.which("bash")
    expected = subprocess.run(
        [bash, "./run.sh", *ARGUMENTS],
        cwd=tmp_path,
        env=VARIABLES | {"PATH": f"{tmp_path}:{Path(bash).parent}:/usr/bin"},
        capture_output=True,
        text=True,
        check=False,
        timeout=30,
    ).stdout.splitlines()
    assert expected
    assert ["|".join(word.text for word in c.words[1:]) for c in commands] == expected
    assert not any(c.branches or word.uncertainty for c in commands for word in c.words)


@pytest.mark.parametrize(
    "script",
    [
        "while true; do probe && break; sleep 1; done; gunicorn a",
        "for i in $(seq 1 30); do probe && break; [ $i = 30 ] && exit 1; done; gunicorn a",
        "f() { probe && return 0; exit 1; }; f; gunicorn a",
        "probe && exit 0; gunicorn a",
        "while true; do gunicorn a & wait; done",
        'if [ "$(id -u)" = 0 ]; then exec gosu app "$0" "$@"; fi; exec gunicorn a',
        "if probe; then exec gosu app gunicorn a; else exec gunicorn a; fi",
        "f() { f; f; }; f; gunicorn a",
    ],
)
def test_server_after_undecided_control_flow_is_found_once(tmp_path, script):
    assert [command.program for command in resolve_script(tmp_path, script)] == ["gunicorn"]


@pytest.mark.parametrize(
    "script",
    [
        "W=1; grep -q a b && W=2",
        'W=1; if [ "$HOSTNAME" = a ]; then W=2; fi',
        "W=1; if [ -f /etc/large ]; then W=2; fi",
        "W=1; while probe; do W=$((W + 1)); done",
        "W=1; for i in 1 2 3; do W=$((W + 1)); done",
        "W=1; read W",
        "f() { W=1; probe && return; W=2; }; f",
    ],
)
def test_variable_that_depends_on_run_time_state_is_uncertain(tmp_path, script):
    (command,) = resolve_script(tmp_path, f"{script}\ngunicorn $W")
    assert command.words[1].uncertainty
