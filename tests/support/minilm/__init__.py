"""sentence-transformers/all-MiniLM-L6-v2 as a GGUF, and what another runtime makes of it."""

import json
from pathlib import Path

import gguf
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
REFERENCE = Path(__file__).with_name("reference.json")
SPECIALS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


def write_minilm(path: Path) -> Path:
    config, words, weights = (
        Path(hf_hub_download(REPOSITORY, name))
        for name in ("config.json", "vocab.txt", "model.safetensors")
    )
    shape = json.loads(config.read_text())
    out = gguf.GGUFWriter(path, "bert")
    out.add_block_count(shape["num_hidden_layers"])
    out.add_context_length(shape["max_position_embeddings"])
    out.add_embedding_length(shape["hidden_size"])
    out.add_feed_forward_length(shape["intermediate_size"])
    out.add_head_count(shape["num_attention_heads"])
    out.add_layer_norm_eps(shape["layer_norm_eps"])
    out.add_token_type_count(shape["type_vocab_size"])
    out.add_causal_attention(False)
    out.add_pooling_type(gguf.PoolingType.MEAN)
    add_vocabulary(out, words.read_text(encoding="utf-8").removesuffix("\n").split("\n"))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, shape["num_hidden_layers"])
    for name, tensor in load_file(weights).items():
        if not name.startswith(("pooler.", "embeddings.position_ids")):
            out.add_tensor(names.get_name(name, (".weight", ".bias")), tensor)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path


def add_vocabulary(out: gguf.GGUFWriter, words: list[str]) -> None:
    """WordPiece marks the pieces that go on a word; llama.cpp marks those that start one."""
    out.add_tokenizer_model("bert")
    out.add_token_list(
        [w if w in SPECIALS else w[2:] if w.startswith("##") else f"\u2581{w}" for w in words]
    )
    control, normal = gguf.TokenType.CONTROL, gguf.TokenType.NORMAL
    out.add_token_types([int(control if word in SPECIALS else normal) for word in words])
    out.add_unk_token_id(words.index("[UNK]"))
    out.add_bos_token_id(words.index("[CLS]"))
    out.add_sep_token_id(words.index("[SEP]"))
