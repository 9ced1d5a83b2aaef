"""Decides which containers run the repository's code when no file ties them to a Dockerfile."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import PurePosixPath

from poolwarden.tools.audit.deployments.images import (
    APPLICATION_WORDS,
    BASE_IMAGES,
    ImageIndex,
    is_infrastructure_name,
)
from poolwarden.tools.audit.deployments.workload import Build, Stack, Workload
from poolwarden.tools.audit.processes.options import find_option
from poolwarden.tools.audit.processes.programs import LAUNCHERS, PYTHON
from poolwarden.tools.audit.python.modules import ModuleIndex
from poolwarden.tools.audit.source_tree import (
    PRODUCTION_WORDS,
    SourceTree,
    is_development_name,
    join_words,
    split_words,
)

_FRONTEND = re.compile(
    r"front|\b(?:ui|spa|client|node|vue|react|angular|svelte|next|nuxt)(?:js)?\b"
)
# A valid image name is lowercase and has a letter, so the deploy script substitutes any other.
_PLACEHOLDER = re.compile(r".*[A-Z<{$].*|[^a-z]*")
_VENDOR_IMAGE = re.compile(
    r"(?:registry\.k8s\.io|k8s\.gcr\.io|gcr\.io/google[-_](?:samples|containers)|mcr\.microsoft\.com"
    r"|docker\.elastic\.co|lscr\.io|(?:docker\.io/)?(?:hashicorp|rancher|kubernetesui|bitnami\w*))/"
)
_RELEASE_WORDS = {"latest", "stable", "main", "master", "staging", "qa", "uat", *PRODUCTION_WORDS}
_ROLE_WORDS = APPLICATION_WORDS | _RELEASE_WORDS | {"service", "dev", "local", "test", "image"}
_TOPIC_WORDS = {"docker", "k8s", "kubernetes", "helm", "postgres", "mysql", "demo", "template"}
_OTHER_RUNTIMES = {"node", "npm", "npx", "yarn", "pnpm", "bun", "php", "ruby", "bundle", "dotnet"}
_PROJECT_NAME = re.compile(r"^name *= *[\"']([\w.-]+)", re.MULTILINE)
_COMMON_VARIABLE = re.compile(r"TZ|PORT|HOST|DEBUG|LOG_LEVEL|(?:POSTGRES|MYSQL|PG|DB|AWS|PYTHON).*")
_MAX_VARIABLES = 20
_CERTAIN = 4
"""The score from which an image is the repository's, whatever other images are beside it."""


def has_python_command(workload: Workload) -> bool:
    return any(map(PYTHON.fullmatch, _list_command_words(workload)))


def is_frontend(workload: Workload) -> bool:
    return bool(_FRONTEND.search(f"{workload.image_name} {workload.name}".lower()))


def runs_support_program(workload: Workload) -> bool:
    """Whether the command starts a proxy, a cache or similar, whatever the image."""
    program = next(iter(_list_command_words(workload)), "")
    if not (program or workload.build):
        return workload.name == "nginx"
    return program.isalpha() and program != "flower" and is_infrastructure_name(program)


def _list_command_words(workload: Workload) -> list[str]:
    words = (*(workload.entrypoint or ()), *(workload.command or ()))
    return [PurePosixPath(text).name for word in words for text in word.text.split()]


def _has_launcher(workload: Workload) -> bool:
    return not LAUNCHERS.isdisjoint(_list_command_words(workload))


def _get_namespace(workload: Workload) -> str:
    """`acme` for `ghcr.io/acme/api:1`. Empty if there is none, or it is a placeholder."""
    namespace = workload.image.rpartition("/")[0].rpartition("/")[2]
    return "" if _PLACEHOLDER.fullmatch(namespace) else namespace


def _has_variant_tag(workload: Workload, build: Build) -> bool:
    """Whether the image's tag names a variant, such as `migration`, that `build` does not."""
    tag = workload.image.partition("@")[0].rpartition("/")[2].partition(":")[2]
    if _list_command_words(workload) or not re.fullmatch(r"[a-z_-]+", tag):
        return False
    known_words = split_words(f"{build.dockerfile} {build.target}") | _RELEASE_WORDS
    return not (is_development_name(tag) or split_words(tag) <= known_words)


class ImageMatcher:
    """Scores each image by its name, command and variables. A stack's best is the repository's."""

    def __init__(
        self, tree: SourceTree, images: ImageIndex, modules: ModuleIndex, stacks: Sequence[Stack]
    ) -> None:
        self._tree = tree
        self._images = images
        self._modules = modules
        self._workloads = [workload for stack in stacks for workload in stack.workloads]
        self._launcher_images = {w.image_name for w in self._workloads if _has_launcher(w)} - {""}

    def iter_workloads(self, stack: Stack) -> Iterator[Workload]:
        """The stack's workloads, with their `origin` filled in."""
        scores = self._select_images(stack)
        for workload in stack.workloads:
            build, is_certain = self._images.find_build(workload), True
            if not (build or workload.source_directory):
                if workload.image_name not in scores or not self._is_unidentified(workload):
                    yield workload
                    continue
                build, score = (
                    self._images.find_default_build(workload),
                    scores[workload.image_name],
                )
                is_certain = _has_launcher(workload) or (
                    not self._images.has_several_projects()
                    and (score >= _CERTAIN or (score > 0 and len(scores) == 1))
                )
            if build and not workload.build and not self._images.is_built_by_compose(workload):
                has_rival = workload.entrypoint is None and self._images.has_alternative(build)
                is_certain &= not (has_rival and not _has_launcher(workload))
            if build and not workload.build and _has_variant_tag(workload, build):
                is_certain = False
            yield replace(workload, origin="own" if is_certain else "assumed")

    def _select_images(self, stack: Stack) -> dict[str, int]:
        """The score of each unidentified image that is taken to be the repository's, by name."""
        images, scores = self._images, Counter[str]()
        unidentified = list(filter(self._is_unidentified, stack.workloads))
        for workload in unidentified:
            score = self._compute_score(workload, stack)
            scores[workload.image_name] = max(score, scores[workload.image_name])
        owners = [
            w
            for w in stack.workloads
            if (build := images.find_build(w)) and build.dockerfile in images.python_dockerfiles
        ]
        # The only image in a cluster's manifests is presumably this repository's.
        if len(scores) == 1 and not (stack.can_name_builds or owners) and images.python_dockerfiles:
            return scores
        # A Dockerfile builds one image, though Compose names it after the service by default.
        is_taken = any(w.image for w in owners) and not images.has_several_projects()
        has_own_image = stack.can_name_builds and any(map(self._is_named_build, self._workloads))
        best_score = _CERTAIN if owners or has_own_image else max(scores.values(), default=0)
        return {
            w.image_name: score
            for w in unidentified
            if (score := scores[w.image_name]) >= _CERTAIN
            or (score and not is_taken and (score == best_score or not _get_namespace(w)))
        }

    def _is_named_build(self, workload: Workload) -> bool:
        is_python = workload.build and workload.build.dockerfile in self._images.python_dockerfiles
        return bool(is_python and _get_namespace(workload))

    def is_named_like_application(self, workload: Workload) -> bool:
        words = split_words(workload.name)
        return not (
            _VENDOR_IMAGE.match(workload.image)
            or is_frontend(workload)
            or is_infrastructure_name(workload.name)
            or words.isdisjoint(APPLICATION_WORDS - {"server"})
        )

    def _is_unidentified(self, workload: Workload) -> bool:
        """Whether nothing names the workload's Dockerfile, and nothing shows that it has none."""
        if workload.source_directory or self._images.find_build(workload):
            return False
        settings = workload.environment.get_variable("DJANGO_SETTINGS_MODULE")
        if workload.command and "celery" in _list_command_words(workload):
            settings = settings or find_option(workload.command, "-A", "--app")
        package = re.split(r"[.:]", settings.text)[0] if settings else ""
        if package.isidentifier() and not any(
            package in p.with_suffix("").parts for p in self._modules.paths
        ):
            return False
        if _has_launcher(workload):
            return not self._images.is_infrastructure(workload)
        program = next(iter(_list_command_words(workload)), "")
        return not (
            self._images.is_infrastructure(workload)
            or is_frontend(workload)
            or runs_support_program(workload)
            or program in _OTHER_RUNTIMES
            or workload.image_name in BASE_IMAGES
            or _VENDOR_IMAGE.match(workload.image)
            or self._is_foreign_namespace(workload)
        )

    def _is_foreign_namespace(self, workload: Workload) -> bool:
        namespace = _get_namespace(workload)
        return (
            bool(namespace and self._own_namespaces)
            and namespace not in self._own_namespaces
            and workload.image_name not in self._launcher_images
            and not self._has_project_name(workload)
        )

    def _compute_score(self, workload: Workload, stack: Stack) -> int:
        if _has_launcher(workload) or workload.image_name in self._launcher_images:
            return _CERTAIN
        image_words = split_words(workload.image_name)
        if any(
            image_words - _ROLE_WORDS == split_words(name) - _ROLE_WORDS != set()
            or join_words(workload.image_name) == join_words(name)
            for name in self._project_names
        ):
            return _CERTAIN
        name_words = split_words(workload.name) - {"deployment"}
        project_words = split_words(" ".join(self._project_names)) - _ROLE_WORDS - _TOPIC_WORDS
        is_public = bool(_get_namespace(workload))
        # Compose files also hold many public images whose names end in a word such as `server`.
        is_product = _get_namespace(workload) == workload.image_name  # as `gitea/gitea` is
        has_role = (name_words <= APPLICATION_WORDS and not is_product) or (
            not (is_public and stack.can_name_builds)
            and not APPLICATION_WORDS.isdisjoint(image_words | name_words)
        )
        is_placeholder = _PLACEHOLDER.fullmatch(workload.image.rpartition("/")[2].partition(":")[0])
        evidence = (
            self._has_project_name(workload) or not project_words.isdisjoint(image_words),
            has_role or bool(is_placeholder) or not self._tree.directories,
            self._runs_own_script(workload),
        )
        score = sum(evidence)
        return min(_CERTAIN - 1, score + (score > 0 and self._sets_own_variable(workload)))

    def _has_project_name(self, workload: Workload) -> bool:
        repository = join_words(re.sub(r"@.*|:[^/]*$", "", workload.image))
        names = (n for n in self._project_names if split_words(n) - _ROLE_WORDS - _TOPIC_WORDS)
        return any(len(name) > 3 and join_words(name) in repository for name in names)

    def _runs_own_script(self, workload: Workload) -> bool:
        names = (name for name in _list_command_words(workload) if name.endswith((".sh", ".py")))
        mounted = {PurePosixPath(path).name for path in workload.mounts if _get_namespace(workload)}
        return any(self._tree.match_files(re.escape(n)) for n in names if n not in mounted)

    def _sets_own_variable(self, workload: Workload) -> bool:
        names = [variable.name for variable in workload.environment.list_variables()]
        names = [name for name in names if name.isupper() and not _COMMON_VARIABLE.fullmatch(name)]
        return any(map(self._modules.search_text, names[:_MAX_VARIABLES]))

    @cached_property
    def _project_names(self) -> list[str]:
        paths = (directory / "pyproject.toml" for directory in self._tree.directories)
        matches = (_PROJECT_NAME.search(self._tree.read_text(p)) for p in paths if p.is_file())
        return [*self._tree.directory_names, *(m[1] for m in matches if m)]

    @cached_property
    def _own_namespaces(self) -> set[str]:
        def is_own(workload: Workload) -> bool:
            if build := self._images.find_build(workload):
                return build.dockerfile in self._images.python_dockerfiles
            return self._has_project_name(workload) and not self._images.is_infrastructure(workload)

        return {_get_namespace(workload) for workload in self._workloads if is_own(workload)} - {""}
