"""llama.cpp's errors, reworded where the user can do something about them."""

import re

TQ3_TYPES = {44: "TQ3_1S", 46: "TQ3_4S"}
IK_TYPES = range(133, 159)


def explain(error: str) -> str:
    if match := re.search(r"tensor '(.*)' has invalid ggml type (-?\d+)", error):
        return (
            f"its tensor {match[1]} has type {match[2]} ({_origin(int(match[2]))}), which this "
            "llama.cpp cannot read; choose another quantisation, or set LLAMA_CPP_LIB_PATH to the "
            "folder of a libllama that can"
        )
    if re.search(r"out of memory|failed to allocate|OutOf\w+Memory", error, re.IGNORECASE):
        return f"{error}; raise --fit-target, or see `slotwise plan` for what fits"
    return error


def _origin(ggml_type: int) -> str:
    if ggml_type in TQ3_TYPES:
        return f"{TQ3_TYPES[ggml_type]} in the fork llama.cpp-tq3"
    if ggml_type in IK_TYPES:
        return "from the fork ik_llama.cpp"
    return "from a fork, or a later version"
