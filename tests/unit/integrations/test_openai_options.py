"""The OpenAI adapter takes every option of a sandbox, and keeps its positions and saved form."""

from datetime import timedelta

import pytest
from pydantic import ValidationError

from pinfold.integrations.openai_agents import PinfoldSandboxClientOptions as Options
from pinfold.integrations.openai_agents.options import ClientOptions, given, sandbox_options
from pinfold.sdk.sandbox.options import SandboxOptions

RELEASED = """image runtime snapshot source vcpus memory processes disk timeout env tags persistent
    mounts snapshot_expiration keep_last_snapshots network secrets ports private_previews wait
    workspace_persistence"""
POSITIONS = RELEASED.split()


def test_each_option_of_a_sandbox_is_a_field_and_each_field_a_typed_keyword():
    assert SandboxOptions.__annotations__.keys() <= Options.model_fields.keys()
    assert ClientOptions.__annotations__.keys() == Options.model_fields.keys()


def test_the_positions_stay():
    assert list(Options.model_fields)[1 : len(POSITIONS) + 1] == POSITIONS
    assert given(Options("tiny", None, "snap")) == {
        "image": "tiny",
        "runtime": None,
        "snapshot": "snap",
    }


def test_the_engine_is_saved_and_reaches_the_sandbox():
    saved = Options(engine="microvm", vcpus=1).model_dump_json()
    assert sandbox_options(Options.model_validate_json(saved), {}) == {
        "engine": "microvm",
        "vcpus": 1,
    }


def test_a_duration_is_saved_in_a_form_that_a_sandbox_takes():
    saved = Options(idle=timedelta(minutes=10)).model_dump_json()
    assert sandbox_options(Options.model_validate_json(saved), {}) == {"idle": 600}


def test_what_is_saved_without_an_engine_has_no_new_key():
    assert list(Options().model_dump()) == ["type", *POSITIONS]


@pytest.mark.parametrize("wrong", [{"engine": 3}, {"engin": "microvm"}])
def test_a_wrong_option_is_refused(wrong):
    with pytest.raises(ValidationError, match="engin"):
        Options(**wrong)
