import functools

import pytest

from slotwise.chat.templates.sources import built_in
from tests.support.chats import Speaker, chat_templates, vocabulary_for
from tests.support.replies import Talker


class Speakers(dict):
    def __repr__(self):  # a failing property test prints its arguments
        return "speakers"


@pytest.fixture(scope="session")
def speakers(llama_source, tmp_path_factory):
    """A `Speaker` for each real template and each of our own, by name."""
    folder = tmp_path_factory.mktemp("vocabularies")
    own = {name: path.read_text(encoding="utf-8") for name, path in built_in().items()}
    return Speakers(
        (name, Speaker(vocabulary_for(source, folder / f"{name}.gguf"), source))
        for name, source in (chat_templates(llama_source) | own).items()
    )


@pytest.fixture
def everywhere(speakers):
    """Runs a check under every template, and reports all that fail it."""

    def run(check, but=()):
        failures = {}
        for name, speaker in speakers.items():
            try:
                if name not in but:
                    check(speaker)
            except Exception as error:
                failures[name] = repr(error)[:300]
        assert not failures, "\n".join(f"{name}: {why}" for name, why in failures.items())

    return run


@pytest.fixture(scope="session")
def talker(speakers):
    """A `Talker` for a speaker, or for a template's name and some settings."""

    @functools.cache
    def load(speaker, **settings):
        speaker = speakers.get(speaker, speaker)
        if settings:
            speaker = Speaker(speaker.vocabulary, speaker.chat.template_source, **settings)
        return Talker(speaker)

    return load
