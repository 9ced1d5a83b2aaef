"""Deployment files that audit recognizes but does not read."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from poolwarden.tools.audit.file_access import read_file
from poolwarden.tools.audit.settings import Location, Unknown
from poolwarden.tools.audit.source_tree import SourceTree
from poolwarden.tools.common.errors import InputError

_SCRIPT = re.compile(r"(?<=/)[\w.-]{1,100}\.sh\b")
_MAX_SCRIPTS = 20
PLATFORM_FILES = ("fly.toml", "render.yaml", "serverless.yml", "heroku.yml", "helmfile.yaml")
_FORMATS = (
    *((name, re.escape(name), "") for name in PLATFORM_FILES),
    ("Helmfile", r"helmfile.*\.gotmpl", ""),
    ("Cloud Foundry", r".*manifest.*\.ya?ml(?:\.j2)?", r"^[\"']?applications[\"']?\s*:"),
    ("AWS CDK", r"cdk\.json", ""),
    ("CloudFormation", r".*\.ya?ml|.*template(?:\.json)?", r"^[ \t]*\"?Type\"?\s*:\s*[\"']?AWS::"),
    ("Amazon ECS", r".*task.*\.json|dockerrun\.aws\.json", "containerDefinitions|AWSEBDockerrun"),
    ("AWS Copilot", r"manifest\.ya?ml", r"^type\s*:.*(?:Service|Job)\s*$"),
    ("Jinja manifests", r".*\.ya?ml\.(?:j2|jinja2?)", r"^kind: *(?:Deploy|StatefulSet|CronJob)"),
    ("crontab", r".*cron(?:tab|job)?s?(?:\.txt)?", r"^[\d*@].*(?:python|manage\.py|flask )"),
    ("Apache's mod_wsgi", r".*\.conf(?:\.\w+)?", r"^[ \t]*WSGI(?:ScriptAlias|DaemonProcess)\b"),
    ("cron.json", r"cron\.json", ""),
    ("cron jobs in app.json", r"app\.json", r'"cron"\s*:\s*\[\s*\{'),
    ("PM2", r"ecosystem\.config\.\w+", r"python|\.py\b"),
    ("Elastic Beanstalk", r".*\.config", r"^(?:option_settings|container_commands)\s*:"),
    ("Podman Quadlet", r".*\.container", r"^\[Container\]"),
    ("Azure Container Instances", r".*\.ya?ml", r"^type *: *Microsoft\.(?:ContainerInstance|App)/"),
    ("AWS App Runner", r"apprunner\.ya?ml", ""),
    ("DigitalOcean App Platform", r".*\.ya?ml", r"^[ -]+(?:run_command|instance_size_slug) *:"),
    ("Jinja Compose files", r".*compose.*\.(?:j2|jinja2?)", r"^services *:"),
    ("Vercel", r"(?:vercel|now)\.json", r"python|\.py\b"),
    ("Zappa", r"zappa_settings\.(?:json|ya?ml)", ""),
    ("Platform.sh", r"\.platform\.app\.yaml", ""),
    ("Kamal", r"deploy\.yml", r"^servers\s*:"),
    ("Ofelia", r".*compose.*\.ya?ml", r"^[^#\n]*ofelia\.job-.*command.*(?:python|manage\.py)"),
    ("App Engine", r".*\.ya?ml", r"^runtime\s*:\s*[\"']?(?:python|custom)"),
    ("Terraform", r".*\.tf(?:\.json)?", ""),
    ("Pulumi", r"pulumi\.ya?ml", ""),
    ("Bicep", r".*\.bicep", ""),
    ("Nomad", r".*\.nomad(?:\.hcl)?", ""),
    ("Railway", r"railway\.(?:json|toml)", ""),
    (
        "systemd",
        r".*\.service(?:\.j2)?",
        r"^[ \t]*ExecStart\s*=.*(?:python|corn|wsgi|celery|daphne|venv|\.py)",
    ),
)
"""Each format's name, and the patterns of its file names and of its text."""


def iter_unread_formats(tree: SourceTree) -> Iterator[Unknown]:
    """One unknown for each format, at the file that is nearest to the root."""
    for name, name_pattern, text_pattern in _FORMATS:
        candidates = tree.match_files(name_pattern)
        if name == "crontab":
            candidates += [path for path in tree.match_files(".*") if path.parent.name == "cron.d"]
        paths = [
            path
            for path in dict.fromkeys(candidates)
            if _has_text(path, text_pattern, tree) and not tree.is_development_file(path)
        ]
        if paths:
            suffix = f", here and in {len(paths) - 1} more file(s)" if paths[1:] else ""
            yield Unknown(
                f"audit does not read this deployment format ({name}){suffix}",
                Location(str(min(paths, key=lambda path: (len(path.parts), path)))),
            )


def _has_text(path: Path, pattern: str, tree: SourceTree) -> bool:
    """A shell script's name also stands for the management commands that it runs."""

    def expand_script(match: re.Match[str]) -> str:
        lines = []
        with suppress(InputError):
            if script := tree.find_file(match[0], path):
                lines = read_file(script).splitlines()
        return " ".join([match[0], *(line for line in lines if "manage.py" in line)])

    with suppress(InputError):
        text = read_file(path) if pattern else ""
        if "python" in pattern and ".sh" in text:
            text = _SCRIPT.sub(expand_script, text, count=_MAX_SCRIPTS)
        return re.search(pattern, text, re.MULTILINE) is not None
    return False
