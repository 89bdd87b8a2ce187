"""A random importance matrix for a model, in either of llama-imatrix's formats."""

import math
import struct

import gguf
import numpy as np

from slotwise.models.header import read_header

CALLS = 3


def write_imatrix(path, model, without="token_embd"):
    """GGUF, or the older format if the name ends in .dat. `without` starts the names left out."""
    chance = np.random.default_rng(0)
    sums = {
        name: chance.gamma(1, size=(math.prod(shape[2:]), shape[0])).astype(np.float32)
        for name, shape, *_ in read_header(model).tensors
        if len(shape) > 1 and not name.startswith((without, "token_embd"))
    }
    if path.suffix == ".dat":
        entries = [
            struct.pack(f"<i{len(name)}sii", len(name), name.encode(), CALLS, values.size)
            + values.tobytes()
            for name, values in sums.items()
        ]
        path.write_bytes(struct.pack("<i", len(sums)) + b"".join(entries))
        return path
    writer = gguf.GGUFWriter(path, "imatrix")
    writer.add_array("imatrix.datasets", ["random"])
    writer.add_uint32("imatrix.chunk_count", CALLS)
    writer.add_uint32("imatrix.chunk_size", 1)
    for name, values in sums.items():
        writer.add_tensor(f"{name}.in_sum2", values)
        writer.add_tensor(f"{name}.counts", np.full((len(values), 1), CALLS, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
