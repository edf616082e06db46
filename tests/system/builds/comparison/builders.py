"""Builds a case with each of the two builders. Both give an `Outcome`."""

import io
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import pinfold
from tests.system.builds.comparison import givens, outcome
from tests.system.builds.comparison.cases import Case


@dataclass(frozen=True)
class Outcome:
    failure: str | None = None
    settings: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)

    @classmethod
    def of(cls, config, layers):
        return cls(None, outcome.settings(config), outcome.files(layers))


class WithBuildah:
    def __init__(self, buildah):
        self._buildah = buildah
        for name, archive in givens.images().items():
            self._buildah.load(name, archive)
        for name, value in givens.SECRETS.items():
            (buildah.directory / name).write_text(value)
        assert not self.build(Case(givens.TRIGGERING), "triggering").failure

    def build(self, case, name="built"):
        options = [
            *(f"--build-arg={key}={value}" for key, value in case.args.items()),
            *(f"--secret=id={key},src=/srv/{key}" for key in givens.SECRETS),
            *([f"--target={case.target}"] if case.target else []),
        ]
        with tempfile.TemporaryDirectory() as made:
            files = {"Dockerfile": case.dockerfile(case.for_buildah), **case.files}
            context = givens.write_context(Path(made), files)
            options += ["--no-cache", "--file=/mnt/context/Dockerfile"]
            result = self._buildah.build(context, name, *options, check=False)
        if result.returncode:
            return Outcome(result.stderr)
        return Outcome.of(*self._buildah.image(name))


class WithPinfold:
    def __init__(self, server):
        self._server = server
        self._client = pinfold.Client(url=server.url, token=server.token)
        for name, archive in givens.images().items():
            server.api.post("/pinfold/v1/images/import", params={"name": name}, content=archive)
        assert not self.build(Case(givens.TRIGGERING), "triggering").failure

    def build(self, case, name="built"):
        """The cache stays on, so a key that two cases wrongly share shows as a difference."""
        with tempfile.TemporaryDirectory() as made:
            files = {"Dockerfile": case.dockerfile(), **case.files}
            try:
                pinfold.Images.build(
                    givens.write_context(Path(made), files),
                    name=name,
                    build_args=case.args,
                    target=case.target,
                    build_secrets=givens.SECRETS,
                    client=self._client,
                )
            except pinfold.InvalidRequestError as error:
                return Outcome(error.message)
        archive = io.BytesIO()
        pinfold.Images.export(name, archive, client=self._client)
        return Outcome.of(*outcome.read_archive(archive.getvalue()))
