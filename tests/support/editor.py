"""The script of a code model that has fill-in-the-middle tokens."""

CODE = "\n    x = 1\n    return x\nprint(f())"
SCRIPT = {"def f():": f"{CODE}<|im_end|>", " + 2<|fim_middle|>": " 40<|im_end|>"}
_FIM = ("fim_prefix", "fim_suffix", "fim_middle", "repo_name", "file_sep")
TOKENS = {"control": ["<|im_start|>", *(f"<|{name}|>" for name in _FIM)]}
