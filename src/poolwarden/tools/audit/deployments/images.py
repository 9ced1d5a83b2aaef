"""Finds the Dockerfile behind a workload's image."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from poolwarden.tools.audit.deployments.workload import Build, Workload, get_image_name
from poolwarden.tools.audit.parsers.dockerfile import Image, read_dockerfile, read_stages
from poolwarden.tools.audit.source_tree import (
    PRODUCTION_WORDS,
    SourceTree,
    count_common_parts,
    is_development_name,
    is_production_name,
    join_words,
    split_words,
)
from poolwarden.tools.audit.targets import get_server_kind
from poolwarden.tools.common.errors import InputError

_INFRASTRUCTURE = re.compile(
    r"postg|mysql|mariadb|percona|timescale|pgvect|pgautoupgrade|paradedb|pgbouncer"
    r"|pgadmin|adminer|phpmyadmin|pgweb|redis|valkey|mongo|clickhouse"
    r"|rabbit|memcache|elastic|opensearch|kibana|kafka|zookeeper|minio|nginx|traefik|caddy|envoy"
    r"|proxy|certbot|mailhog|mailpit|prometheus|grafana|exporter|jaeger|otel|busybox|flower"
    r"|defaultbackend|ingress|cert-manager|opentelemetry|metrics|swagger|watchtower|cloudflared"
    r"|loki|tempo\b|promtail|fluent|solr|icecast|localstack|selenium|varnish|influxdb|neo4j"
    r"|qdrant|ollama|restic|backup|kubectl|curl"
)
APPLICATION_WORDS = {
    "webapp",
    "app",
    "api",
    "web",
    "backend",
    "server",
    "django",
    "flask",
    "fastapi",
    "worker",
}
BASE_IMAGES = {"alpine", "debian", "ubuntu", "node", "golang", "maven"}
_PLAIN_IMAGES = BASE_IMAGES | {"python", "pypy", "uv", "fedora", "miniconda3"}
_DOCKER_DIRECTORY = re.compile(r"([^/]+)/docker(?:/app)?$")
_FILLER_WORDS = {"service", "svc", "app", "application", "server", "deployment"}
_BACKGROUND_STAGE = re.compile(r"worker|celery|beat|scheduler|cron|migrat")
_PYTHON_IMAGE = re.compile(r"(?i)python|\bpip3?\b|\buv\b|poetry|conda|gunicorn|uvicorn|uwsgi")


def is_infrastructure_name(name: str) -> bool:
    is_application = not split_words(name).isdisjoint({"api", "django", "flask", "fastapi"})
    return bool(_INFRASTRUCTURE.search(name)) and not is_application


def has_plain_base(image: Image) -> bool:
    """Whether its base image has no application, and starts only a shell or an interpreter."""
    return get_image_name(image.base_image) in _PLAIN_IMAGES


def is_database_name(name: str) -> bool:
    """Whether a workload's name says that it is a database server or a pooler."""
    return is_infrastructure_name(name) or not split_words(name).isdisjoint(
        {"db", "database", "pg"}
    )


def _has_infrastructure_image(workload: Workload) -> bool:
    return workload.build is None and is_infrastructure_name(workload.image_name)


def _is_infrastructure_image(image: Image) -> bool:
    name = "" if image.installs_python else get_image_name(image.base_image)
    # An image that is built on a database server's may be for its client programs.
    return is_infrastructure_name(name) and get_server_kind(name) is None


def _is_named_like(name: str, label: str) -> bool:
    """Whether an image or workload `name` refers to a Dockerfile's or its directory's `label`."""
    words, label_words = (split_words(text) - _FILLER_WORDS for text in (name, label))
    is_equal = join_words(name) == join_words(label) or (bool(words) and words == label_words)
    return is_equal or name.endswith(f"-{label}")


class ImageIndex:
    def __init__(self, tree: SourceTree, workloads: Iterable[Workload]) -> None:
        self._tree = tree
        workloads = list(workloads)
        self._images: dict[Build, Image] = {}
        self._named_dockerfiles: dict[tuple[str, str, str], Path | None] = {}
        self._builds: dict[Path, list[Build]] = {}
        build_counts = Counter(w.build.dockerfile for w in workloads if w.build)
        self._dockerfiles = sorted(
            tree.list_files("dockerfile"),
            key=lambda p: (
                tree.is_development_file(p),
                "prod" not in str(p),
                len(p.parts),
                -build_counts[p],
                len(p.name),
            ),
        )
        self.python_dockerfiles = list(filter(self._is_python_dockerfile, self._dockerfiles))
        # A development file may reuse the application's image name for a frontend's tools.
        self._named_builds = {
            w.image_name: w.build
            for is_development in (True, False)
            for w in workloads
            if w.build and w.image and w.build.dockerfile.is_file()
            if tree.is_development_file(Path(w.location.path)) == is_development
            if not is_development or w.build.dockerfile in self.python_dockerfiles
        }

    def read_image(self, build: Build) -> Image | None:
        """None after reporting that the Dockerfile is missing or invalid."""
        if build not in self._images:
            with self._tree.isolate_errors(build.dockerfile):
                read_base = partial(self._read_base_image, build.dockerfile)
                self._images[build] = read_dockerfile(
                    build.dockerfile, build.context, build.target, build.arguments, read_base
                )
        return self._images.get(build)

    def _read_base_image(self, dockerfile: Path, reference: str) -> Image | None:
        """The image of another Dockerfile that Compose names, or whose path names, `reference`."""
        name = get_image_name(reference)
        words = split_words(name)
        builds = (
            self.create_build(path)
            for path in self.python_dockerfiles
            if path != dockerfile
            and len(words) > 1
            and words <= split_words(str(path))
            and not words.isdisjoint(split_words(f"{path.parent.name} {path.name}"))
        )
        build = self._named_builds.get(name) or next(builds, None)
        if build and build.dockerfile != dockerfile:
            with suppress(InputError):
                return read_dockerfile(build.dockerfile, build.context, build.target)
        return None

    def is_infrastructure(self, workload: Workload) -> bool:
        """Whether the image is a proxy, cache or similar, or is built on one without Python."""
        if workload.build is None:
            return _has_infrastructure_image(workload)
        image = self.read_image(workload.build)
        return image is not None and _is_infrastructure_image(image)

    def find_build(self, workload: Workload) -> Build | None:
        """The build that the files name, or else a Dockerfile that is named like the image."""
        if workload.build or workload.source_directory:
            return workload.build
        if _has_infrastructure_image(workload):
            return self._find_server_build(workload)
        if workload.image_name in _PLAIN_IMAGES:
            return None
        origin = Path(workload.location.path)
        key = workload.image, workload.name, workload.location.path
        if key not in self._named_dockerfiles:
            self._named_dockerfiles[key] = self._find_named_dockerfile(workload)
        path = self._named_dockerfiles[key]
        build = self._named_builds.get(workload.image_name)
        if build and not path and build.dockerfile.parent != origin.parent:
            path = self._find_sibling_dockerfile(workload)
        if build is None or (path and path.parent == origin.parent != build.dockerfile.parent):
            return self.create_build(path, workload) if path else None
        # A development file may give the production image's name to a development stage.
        if is_development_name(build.target) and not self._tree.is_development_file(origin):
            return replace(build, target=self.create_build(build.dockerfile, workload).target)
        return build

    def _find_server_build(self, workload: Workload) -> Build | None:
        """For a database image with the project's name, the only Dockerfile of that server."""
        kind, words = get_server_kind(workload.image_name), split_words(workload.image)
        names = self._tree.directory_names
        projects = (split_words(name) for name in names if not is_database_name(name))
        if not (kind and any(project and project <= words for project in projects)):
            return None
        paths = self._server_dockerfiles.get(kind, [])
        return self.create_build(paths[0]) if len(paths) == 1 else None

    @cached_property
    def _server_dockerfiles(self) -> dict[str, list[Path]]:
        """For each kind of server, the production Dockerfiles whose last stage extends it."""
        paths: dict[str, list[Path]] = {}
        for path in self._dockerfiles:
            for image in list(self._read_stages(path, path.parent).values())[-1:]:
                kind = get_server_kind(get_image_name(image.base_image))
                if kind and not (image.installs_python or self._tree.is_development_file(path)):
                    paths.setdefault(kind, []).append(path)
        return paths

    def _find_named_dockerfile(self, workload: Workload) -> Path | None:
        """The nearest Dockerfile whose own name, or whose project's, the workload has."""
        names = {workload.image_name} - {""}
        # Compose has `build` for its own images, so there a service's name does not identify one.
        if not ("/" in workload.image and workload.is_compose_service):
            names.add(workload.name.lower())

        def rank_match(path: Path) -> tuple[int, int]:
            label = re.sub(r"[._-]?dockerfile[._-]?", "", path.name.lower())
            directory = path.resolve().parent
            # In a monorepo, the name is above the directory that holds the Dockerfiles.
            match = _DOCKER_DIRECTORY.search(directory.as_posix())
            project = (match[1] if match else directory.name).lower()
            labels = {f"{project}-{label}": 3, label: 2} if label else {}
            # A directory's name refers to its Python image, not to a database's or proxy's.
            if path in self.python_dockerfiles or not any(
                other.parent == path.parent for other in self.python_dockerfiles
            ):
                labels[project] = 1 if _BACKGROUND_STAGE.search(label) else 2
            ranks = (r for text, r in labels.items() if any(_is_named_like(n, text) for n in names))
            return max(ranks, default=0), count_common_parts(path, Path(workload.location.path))

        path = max(self._dockerfiles, key=rank_match, default=None)
        return path if path and rank_match(path)[0] else None

    def find_default_build(self, workload: Workload | None = None) -> Build | None:
        """None for a stock image, whose code is mounted."""
        paths = self.python_dockerfiles
        if not paths or (workload and workload.image_name in _PLAIN_IMAGES):
            return None
        sibling = workload and self._find_sibling_dockerfile(workload)
        return self.create_build(sibling or paths[0], workload)

    def _find_sibling_dockerfile(self, workload: Workload) -> Path | None:
        """The nearest one under a deployment file's directory, if that is named for production."""
        directory = Path(workload.location.path).parent
        if not (is_production_name(directory.name) or directory.name == "release"):
            return None
        paths = (path for path in self.python_dockerfiles if path.is_relative_to(directory))
        return min(paths, key=lambda path: len(path.parts), default=None)

    def is_built_by_compose(self, workload: Workload) -> bool:
        """Whether a Compose service gives the name of the workload's image to its `build`."""
        return workload.image_name in self._named_builds

    def has_alternative(self, build: Build) -> bool:
        """Whether a Dockerfile beside that of `build` has another command for production."""

        def get_command(other: Build) -> str:
            image = self.read_image(other) or Image()
            return " ".join(word.text for word in (*image.entrypoint, *image.command))

        commands = {
            get_command(self.create_build(path))
            for path in self.python_dockerfiles
            if path != build.dockerfile
            and path.parent == build.dockerfile.parent
            and split_words(path.name) <= {"dockerfile", *PRODUCTION_WORDS}
        }
        commands -= {"", get_command(build)}
        return not all(re.search(r"runserver|--reload|flask run", text) for text in commands)

    def has_several_projects(self) -> bool:
        return len({self.create_build(path).context for path in self._dockerfiles}) > 1

    def create_build(self, dockerfile: Path, workload: Workload | None = None) -> Build:
        """The target is the stage named like `workload`, or the last one for production."""
        builds = self.list_builds(dockerfile)
        words = split_words(f"{workload.image_name} {workload.name}") if workload else set()
        named = (build for build in builds if build.target and split_words(build.target) <= words)
        generic = (build for build in builds if build.target in APPLICATION_WORDS - {"worker"})
        default = builds[-1]
        if _BACKGROUND_STAGE.search(default.target):
            default = next(generic, default)
        return next(named, default)

    def list_builds(self, dockerfile: Path) -> list[Build]:
        """One for each production stage that has a command and is not another one's base."""
        if dockerfile not in self._builds:
            context = self._find_context(dockerfile)
            stages = {
                name: image
                for name, image in self._read_stages(dockerfile, context).items()
                if (image.command or image.entrypoint) and not is_development_name(name)
            }
            parents = {image.parent_stage for image in stages.values()}
            # A stage that only inherits its command, and is copied from, is a build step.
            copied = {name for image in stages.values() for name in image.copied_stages}
            parents |= {
                name for name in copied & stages.keys() if stages[name].is_command_inherited
            }
            targets = [name for name in stages if name not in parents] or [""]
            self._builds[dockerfile] = [Build(dockerfile, context, name) for name in targets]
        return self._builds[dockerfile]

    def _read_stages(self, dockerfile: Path, context: Path) -> dict[str, Image]:
        """Empty for an invalid file, which `read_image` reports if a workload uses it."""
        with suppress(InputError):
            return read_stages(dockerfile, context)
        return {}

    def _find_context(self, dockerfile: Path) -> Path:
        """The directory with most of the copied paths, then the nearest with a project file."""
        markers = ("pyproject.toml", "requirements.txt", "manage.py", "setup.py", "Pipfile")
        root = next(
            (d for d in self._tree.directories if dockerfile.is_relative_to(d)), dockerfile.parent
        )
        stages = self._read_stages(dockerfile, Path()).values()
        sources = {source for image in stages for source in image.copies.values()}
        return max(
            (d for d in dockerfile.parents if d.is_relative_to(root)),
            key=lambda d: (
                sum(os.path.exists(d / source) for source in sources),
                any((d / marker).is_file() for marker in markers),
            ),
        )

    def _is_python_dockerfile(self, path: Path) -> bool:
        if not _PYTHON_IMAGE.search(self._tree.read_text(path)):
            return False
        stages = list(self._read_stages(path, path.parent).values())
        return not stages or not _is_infrastructure_image(stages[-1])
