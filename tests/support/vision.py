"""Images for the engine's tests, and an oracle that places them by libmtmd's own rules."""

import ctypes
import hashlib

import numpy as np
from llama_cpp import mtmd_cpp as mtmd
from msgspec.structs import replace

from slotwise.backend.context import BatchItem
from slotwise.backend.projector import Projector
from slotwise.core import pixels
from slotwise.core.images import PromptImage
from slotwise.core.messages import Prompt
from slotwise.core.settings import Settings
from tests.support.engine import Cold, job
from tests.support.pictures import png


class Gallery:
    """Hands out images as tokens, and finds them again in prompts."""

    def __init__(self, rig, earlier=None):
        self._encoder, self._known = rig.loaded.images, earlier._known if earlier else {}

    def tokens(self, seed, width=128, height=96):
        return self.of_file(png(seed, width, height))

    def of_file(self, data):
        digest = hashlib.sha256(data).digest()
        tokens = self._encoder.shape(pixels.size(data)).tokens(digest)
        first = next(at for at, token in enumerate(tokens) if token < 0)
        self._known[tokens[first]] = PromptImage(-first, len(tokens) - first, data, digest)
        return tokens

    def attach(self, prompt):
        prompt = prompt if isinstance(prompt, Prompt) else Prompt(list(prompt))
        found = [(at, self._known[it]) for at, it in enumerate(prompt.tokens) if it in self._known]
        images = [replace(it, start=at + it.start, end=at + it.end) for at, it in found]
        return replace(prompt, images=tuple(images))

    def job(self, prompt, max_tokens=8, **options):
        return job(self.attach(prompt), max_tokens, logprobs=0, **options)


class ColdVision(Cold):
    """libmtmd's helper decodes each image, and says at which position the text goes on."""

    def __init__(self, model, projector):
        super().__init__(model)
        self._projector = Projector(projector, self._context, Settings(threads=1), "")
        self._images = ()

    def check(self, job, outcome):
        self._images = job.prompt.images
        super().check(job, outcome)

    def logprobs(self, tokens, outputs):
        self._memory.clear(0)
        offset = position = 0
        for image in self._images:
            if text := tokens[offset : image.start]:
                self._context.decode([BatchItem(0, position, text)])
            offset, position = image.end, self._read(image, position + len(text))
        rows = self._context.decode([BatchItem(0, position, tokens[offset:], outputs)])
        return rows - np.log(np.exp(rows).sum(axis=1, keepdims=True))

    def _read(self, image, position):
        picture, after = pixels.decode(image.data), ctypes.c_int32()
        rgb = ctypes.c_uint8 * (3 * picture.width * picture.height)
        bitmap = mtmd.mtmd_bitmap_init(*picture.size, rgb.from_buffer_copy(picture.tobytes()))
        chunks, marker = mtmd.mtmd_input_chunks_init(), mtmd.mtmd_default_marker()
        text = mtmd.mtmd_input_text(text=marker, text_len=len(marker), parse_special=True)
        projector, bitmaps = self._projector._pointer, (ctypes.c_void_p * 1)(bitmap)
        assert not mtmd.mtmd_tokenize(projector, chunks, ctypes.byref(text), bitmaps, 1)
        assert not mtmd.mtmd_helper_eval_chunks(
            projector, self._context.pointer, chunks, position, 0, 4096, False, ctypes.byref(after)
        )
        mtmd.mtmd_input_chunks_free(chunks)
        mtmd.mtmd_bitmap_free(bitmap)
        return after.value

    def __exit__(self, *_):
        self._projector.close()
        super().__exit__()
