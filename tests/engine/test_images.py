"""Images in the engine: what is encoded, what is computed, and that the logits are right."""

import random
import shutil
import threading
from pathlib import Path

import pytest

from slotwise.backend.projector import Projector
from slotwise.cache import slot_file
from slotwise.cache.tokens import pack
from slotwise.core.errors import RequestError, StartupError
from slotwise.core.events import Failed
from slotwise.core.pixels import BadImage
from slotwise.core.sampling import Sampling
from tests.support.engine import EXACT, Rig, chat, job, text
from tests.support.random_projectors import write_qwen_projector
from tests.support.vision import ColdVision, Gallery

RNG = random.Random(0)
SYSTEM = "system", text(RNG, 40)
QUESTIONS = [text(RNG, 30) for _ in range(3)]
LARGE = 640, 384  # 240 cells, and 20 positions


@pytest.fixture(scope="module")
def cold(hybrid_model, projector):
    with ColdVision(hybrid_model, projector) as cold:
        yield cold


@pytest.fixture
def rig(hybrid_model, projector, tmp_path):
    with Rig(
        hybrid_model, mmproj=projector, batch_size=64, slot_save_path=tmp_path, **EXACT
    ) as rig:
        yield rig


def ask(gallery, *parts, **options):
    user = "user", [token for part in parts for token in part]
    return gallery.job(chat(SYSTEM, user), **options)


def checked(rig, cold, made):
    outcome = rig.run(made)
    assert len(outcome.tokens) == made.options.max_tokens, outcome.end
    cold.check(made, outcome)
    return outcome


def test_a_new_question_about_an_image_computes_only_the_question(rig, cold):
    gallery = Gallery(rig)
    jobs = [ask(gallery, gallery.tokens(1, *LARGE), question) for question in QUESTIONS]
    cached = [checked(rig, cold, made).cached for made in jobs]
    assert cached == [0, *[jobs[0].prompt.images[0].end] * 2]
    assert rig.stats.images_encoded_total == 1


def test_questions_that_arrive_together_share_the_image(rig, cold):
    gallery = Gallery(rig)
    jobs = [ask(gallery, gallery.tokens(1, *LARGE), question) for question in QUESTIONS]
    for made, outcome in zip(jobs, rig.together(jobs), strict=True):
        cold.check(made, outcome)
    assert rig.stats.prompt_tokens_total < len(jobs[0].prompt.tokens) + 100
    assert rig.stats.images_encoded_total == 1


def test_an_image_after_other_text_is_not_encoded_again_but_for_another_salt(rig, cold):
    gallery = Gallery(rig)
    for question in QUESTIONS:
        checked(rig, cold, ask(gallery, question, gallery.tokens(1)))
    assert rig.stats.images_encoded_total == 1
    checked(rig, cold, ask(gallery, gallery.tokens(1), cache_salt="other"))
    assert rig.stats.images_encoded_total == 2


def test_an_image_that_must_not_be_cached_is_not_kept(rig):
    gallery = Gallery(rig)
    rig.run(ask(gallery, gallery.tokens(1), cache_prompt=False))
    assert not rig.loaded.images._recent and not rig.loaded.images._active


def test_images_whose_ids_start_alike_share_no_cell(dense_model, projector):
    """One cell has too few bits to tell all images apart."""
    with (
        Rig(dense_model, mmproj=projector, **EXACT) as rig,
        ColdVision(dense_model, projector) as cold,
    ):
        gallery = Gallery(rig)
        first, second = (ask(gallery, gallery.tokens(seed)) for seed in (1, 2))
        at = next(at for at, token in enumerate(first.prompt.tokens) if token < 0)
        checked(rig, cold, first)
        first.prompt.tokens[at + 3 :] = second.prompt.tokens[at + 3 :]
        assert rig.cache.match(pack(first.prompt.tokens), "", 999).length == at
        assert checked(rig, cold, second).cached == at


def test_a_stream_goes_on_while_an_image_is_encoded(rig, cold, monkeypatch):
    gate, encode = threading.Event(), Projector._encode
    monkeypatch.setattr(Projector, "_encode", lambda *given: gate.wait(60) and encode(*given))
    gallery = Gallery(rig)
    waiting = rig.submit(made := ask(gallery, gallery.tokens(1)))
    stream = rig.submit(job(QUESTIONS[0], 50))
    try:
        while not rig.outcomes[stream].end:
            rig.step()
        assert not rig.outcomes[waiting].tokens
    finally:
        gate.set()
    rig.settle()
    cold.check(made, rig.outcomes[waiting])


def test_a_failed_encoding_fails_its_request_alone(rig, cold, monkeypatch):
    gallery = Gallery(rig)
    made = ask(gallery, gallery.tokens(1))
    with monkeypatch.context() as patch:
        patch.setattr(Projector, "_encode", lambda *_: 1 / 0)
        failed, other = rig.together([made, job(QUESTIONS[0])])
    assert isinstance(failed.end, Failed) and len(other.tokens) == 12
    checked(rig, cold, made)


def test_a_request_that_leaves_in_the_middle_of_an_image_leaves_nothing_wrong(rig, cold):
    gallery = Gallery(rig)
    made = ask(gallery, gallery.tokens(1, *LARGE), QUESTIONS[0])
    id = rig.submit(made)
    while rig.stats.pool_used_tokens < made.prompt.images[0].start + 100:
        rig.step()
    rig.core.cancel(id)
    assert rig.cache.make_room(rig.cache.capacity)
    assert checked(rig, cold, made).cached <= made.prompt.images[0].start + 16
    assert rig.stats.images_encoded_total == 1


@pytest.mark.parametrize("model", ["hybrid_model", "dense_model"])
def test_after_a_restart_images_come_from_the_disk_unencoded(model, request, projector, tmp_path):
    """Without flash attention a block has 128 cells, so these images span several."""
    model = request.getfixturevalue(model)
    settings = EXACT | {"mmproj": projector, "cache_disk": 64, "cache_dir": tmp_path}
    with ColdVision(model, projector) as cold:
        for question, n_encoded in zip(QUESTIONS, (2, 0), strict=False):
            with Rig(model, **settings) as rig:
                gallery = Gallery(rig)
                made = ask(gallery, *(gallery.tokens(it, *LARGE) for it in (1, 2)), question)
                outcome = checked(rig, cold, made)
                assert rig.stats.images_encoded_total == n_encoded
    assert outcome.cached == made.prompt.images[1].end


def test_penalties_and_the_lookup_pass_over_an_image(hybrid_model, projector):
    """The text before the image comes again, so the lookup would guess the image's cells."""
    with Rig(hybrid_model, mmproj=projector, spec_type=("ngram-simple",)) as rig:
        gallery = Gallery(rig)
        image = gallery.tokens(1)
        before = image[: next(at for at, token in enumerate(image) if token < 0)]
        sampling = Sampling(repeat_last_n=-1, repeat_penalty=1.2, logit_bias=((before[-1], 99),))
        made = job(gallery.attach([*image, *before[:-1]]), 8, sampling)
        assert rig.run(made).tokens == [before[-1]] * 8


class TestSavedSlots:
    @pytest.fixture(scope="class")
    @classmethod
    def saved(cls, hybrid_model, projector, tmp_path_factory):
        path = tmp_path_factory.mktemp("slots") / "images"
        with Rig(hybrid_model, mmproj=projector, slot_save_path=path.parent, **EXACT) as rig:
            rig.run(cls.asking(Gallery(rig), 0))
            rig.slot("save", 0, path)
        return path

    @staticmethod
    def asking(gallery, number):
        images = gallery.tokens(1), gallery.tokens(2, *LARGE)
        return ask(gallery, *images, QUESTIONS[number], id_slot=0)

    def restore(self, model, projector, saved):
        """Returns how many images the restoring encoded."""
        with (
            Rig(model, mmproj=projector, slot_save_path=saved.parent, **EXACT) as rig,
            ColdVision(model, projector) as cold,
        ):
            rig.slot("restore", 0, saved)
            n_encoded, made = rig.stats.images_encoded_total, self.asking(Gallery(rig), 1)
            assert checked(rig, cold, made).cached >= made.prompt.images[1].end
            assert rig.stats.images_encoded_total == n_encoded
            return n_encoded

    def test_a_slot_comes_back_without_encoding(self, hybrid_model, projector, saved):
        assert self.restore(hybrid_model, projector, saved) == 0

    def test_it_outlives_a_change_of_projector(self, hybrid_model, saved, tmp_path):
        other = write_qwen_projector(tmp_path / "other.gguf", seed=1, max_tokens=100)
        assert self.restore(hybrid_model, other, saved) == 2

    def test_a_slot_of_version_2_opens(self, rig, cold):
        path = Path(__file__).parent / "slots/images/version-2.slot"
        assert rig.slot("restore", 0, path).tokens > 0
        with path.open("rb") as file:
            (image,) = slot_file.read_header(file).images
        gallery = Gallery(rig)
        made = ask(gallery, gallery.of_file(image.data), QUESTIONS[1])
        assert checked(rig, cold, made).cached >= made.prompt.images[0].end

    def test_a_request_that_left_inside_an_image_is_saved_up_to_it(self, rig, tmp_path):
        made = self.asking(Gallery(rig), 0)
        id, second = rig.submit(made), made.prompt.images[1]
        while rig.stats.pool_used_tokens < second.start + 100:
            rig.step()
        rig.core.cancel(id)
        assert rig.slot("save", 0, tmp_path / "cut").tokens == second.start
        assert rig.slot("restore", 1, tmp_path / "cut").tokens == second.start

    def test_it_needs_a_projector(self, hybrid_model, saved):
        with Rig(hybrid_model) as rig:
            assert "--mmproj" in rig.slot("restore", 0, saved).message

    def test_a_failed_encoding_is_reported(self, hybrid_model, projector, saved, monkeypatch):
        monkeypatch.setattr(Projector, "_encode", lambda *_: 1 / 0)
        with Rig(hybrid_model, mmproj=projector) as rig:  # its cells are of another type
            assert isinstance(rig.slot("restore", 0, saved), RequestError)
            assert not rig.core.is_busy

    def test_text_alone_is_still_saved_as_version_1(self, rig, saved, tmp_path):
        rig.run(job(QUESTIONS[0], id_slot=0))
        rig.slot("save", 0, tmp_path / "text")
        with (tmp_path / "text").open("rb") as text, saved.open("rb") as images:
            assert [slot_file.read_header(it).version for it in (text, images)] == [1, 2]


def test_erasing_a_slot_keeps_what_another_shares_with_it(hybrid_model, projector, cold):
    """Their last shared block is cut, at positions that the image before it has shifted."""
    with Rig(hybrid_model, mmproj=projector, parallel=2, **EXACT) as rig:
        gallery = Gallery(rig)
        jobs = [
            ask(gallery, gallery.tokens(1, *LARGE), question, id_slot=slot % 2)
            for slot, question in enumerate(QUESTIONS)
        ]
        for made in jobs[:2]:
            rig.run(made)
        rig.slot("erase", 0)
        assert rig.cache.make_room(rig.cache.capacity)
        assert checked(rig, cold, jobs[2]).cached == jobs[2].prompt.images[0].end


def test_a_tile_that_attends_to_itself_must_fit_a_micro_batch(swa_model, gemma_projector):
    refusal = pytest.raises(BadImage, match="36 tokens at once; raise --ubatch-size")
    with Rig(swa_model, mmproj=gemma_projector, ubatch_size=32) as rig, refusal:
        rig.loaded.images.shape((64, 64))


def test_a_projector_that_does_not_fit_is_named(hybrid_model, tmp_path):
    narrow = write_qwen_projector(tmp_path / "narrow.gguf", embd=64)
    with pytest.raises(StartupError, match=r"narrow\.gguf: mismatch between text model"):
        Rig(hybrid_model, mmproj=narrow)
    with pytest.raises(StartupError, match=r"cannot load the projector .*model\.gguf"):
        Rig(hybrid_model, mmproj=shutil.copy(hybrid_model, tmp_path / "model.gguf"))
