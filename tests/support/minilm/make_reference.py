"""Write reference.json from the model's ONNX export, with no part of slotwise or llama.cpp.

Needs `pip install onnxruntime tokenizers huggingface-hub`, which the tests themselves do not.
"""

import json
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

EXPORT = "Xenova/all-MiniLM-L6-v2"
TEXTS = (
    "This is an example sentence",
    "A cat sleeps on the windowsill.",
    "Crème brûlée costs €7.50 in 東京!",
    "def mean(xs):\n    return sum(xs) / len(xs)",
    "The prefix tree keeps every prompt that the server has read. " * 25,
)

tokenizer = Tokenizer.from_file(hf_hub_download(EXPORT, "tokenizer.json"))
tokenizer.no_padding()
tokenizer.no_truncation()
session = onnxruntime.InferenceSession(hf_hub_download(EXPORT, "onnx/model.onnx"))
lines = []
for text in TEXTS:
    ids = np.array([tokenizer.encode(text).ids])
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    mean = session.run(None, feed)[0][0].mean(axis=0).astype(float)
    vector = (mean / np.linalg.norm(mean)).round(5).tolist()
    lines.append(json.dumps({"text": text, "tokens": ids.shape[1], "vector": vector}))
Path(__file__).with_name("reference.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")
