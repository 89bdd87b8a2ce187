"""Whatever a GGUF's header holds, it is read, or refused in one line that names the file."""

import struct

from slotwise.core.errors import StartupError
from slotwise.core.settings import Settings
from slotwise.models import locate
from slotwise.models.header import read_header
from slotwise.models.plan.estimate import Estimator
from slotwise.models.plan.machine import Machine
from tests.support.fuzzing import EDGES, damaged, fuzz

KEYS = [
    *("general.architecture", "general.alignment", "split.count", "tokenizer.ggml.tokens"),
    *("llama.context_length", "llama.block_count", "llama.nextn_predict_layers"),
]
TENSORS = ["output.weight", "blk.0.ffn_up_exps.weight", "blk.", "blk.0", "blk.x._exps", ""]


def string(text):
    return struct.pack("<Q", len(text)) + text.encode()


VALUES = [
    *(struct.pack("<IQ", 10, edge) for edge in EDGES),
    *(struct.pack("<If", 6, float(number)) for number in ("0.5", "2", "nan", "inf")),
    *(struct.pack("<I", 8) + string(text) for text in ("llama", "", "2")),
    struct.pack("<Ii", 5, -1),
    struct.pack("<I?", 7, True),
    struct.pack("<IIQ2I", 9, 4, 2, 1, 2),
    struct.pack("<IIQ", 9, 8, 1) + string("a"),
]


def invented(chance):
    """A header that is well formed, with any value under the keys that slotwise reads."""
    keys = {"general.architecture": struct.pack("<I", 8) + string("llama")}
    keys |= {key: chance.choice(VALUES) for key in chance.sample(KEYS, 2)}
    tensors = chance.sample(TENSORS, chance.randrange(3))
    data = struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(keys))
    data += b"".join(string(key) + value for key, value in keys.items())
    for name in tensors:
        data += string(name) + struct.pack("<IQIQ", 1, 4, chance.choice([0, 2, 999]), 0)
    return data + bytes(64)


def test_any_header_is_read_or_refused(tmp_path, draft_model):
    real, path = draft_model.read_bytes(), tmp_path / "m.gguf"
    first = read_header(draft_model).tensors[0]
    header_size = real.index(string(first.name)) + 1000
    plain, biased = Settings(model=path), Settings(model=path, logit_bias=["0+1"])
    machine, read = Machine.here(plain), []

    def check(chance):
        if chance.random() < 0.3:
            path.write_bytes(damaged(chance, real[:header_size]) + real[header_size:])
        else:
            path.write_bytes(invented(chance))
        try:
            locate(chance.choice([plain, biased]))
            with Estimator(plain, path, machine) as estimator:
                read.append(estimator.drafts(plain))
        except StartupError as error:
            assert str(error).isprintable()
            assert str(path) in str(error) or "--logit-bias" in str(error)
        else:
            assert read_header(path).size <= path.stat().st_size

    fuzz(check, 400)
    assert read
