"""For the converter's environment: `convert SOURCE MODEL TARGET [--pooler]` or `score MODEL`.

Scores come from transformers, for the [query, document] pairs on standard input.
"""

import json
import runpy
import sys


def convert(source, model, target, pooler=""):
    """llama.cpp's own converter. With `pooler`, it keeps that as the head's first layer."""
    sys.path[:0] = [source, f"{source}/gguf-py"]
    from conversion.bert import BertModel

    keep = BertModel.filter_tensors

    def renamed(item):
        return keep((item[0].replace("bert.pooler.dense", "classifier.dense"), item[1]))

    if pooler:
        BertModel.filter_tensors = staticmethod(renamed)
    sys.argv = ["convert", model, "--outtype", "f16", "--outfile", target]
    runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")


def score(model):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    queries, documents = map(list, zip(*json.load(sys.stdin), strict=True))
    tokenizer = AutoTokenizer.from_pretrained(model)
    batch = tokenizer(
        queries, documents, padding=True, truncation="only_second", return_tensors="pt"
    )
    logits = AutoModelForSequenceClassification.from_pretrained(model)(**batch).logits
    print(json.dumps(logits[:, 0].tolist()))


if __name__ == "__main__":
    {"convert": convert, "score": score}[sys.argv[1]](*sys.argv[2:])
