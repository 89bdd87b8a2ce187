"""llama.cpp's errors, reworded where the user can do something about them."""

import re

FORK_TYPES = {
    "llama.cpp-tq3": {44: "TQ3_1S", 46: "TQ3_4S"},
    "ik_llama.cpp": {
        133: "Q6_0",
        137: "IQ2_K",
        138: "IQ3_K",
        139: "IQ4_K",
        140: "IQ5_K",
        141: "IQ6_K",
        144: "IQ4_KS",
        145: "IQ2_KS",
        146: "IQ4_KSS",
        152: "IQ5_KS",
        153: "IQ2_KT",
        154: "IQ3_KT",
        155: "IQ4_KT",
        156: "IQ3_KS",
        157: "IQ2_KL",
        158: "IQ1_KT",
    },
}


def explain(error: str) -> str:
    if match := re.search(r"tensor '(.*)' has invalid ggml type (-?\d+)", error):
        return (
            f"its tensor {match[1]} has {_foreign_type(int(match[2]))}, which this llama.cpp "
            "cannot read; choose another quantisation, or set LLAMA_CPP_LIB_PATH to the folder "
            "of a libllama that can"
        )
    if re.search(r"out of memory|failed to allocate|OutOf\w+Memory", error, re.IGNORECASE):
        return f"{error}; raise --fit-target, or see `slotwise plan` for what fits"
    return error


def _foreign_type(number: int) -> str:
    for fork, names in FORK_TYPES.items():
        if number in names:
            return f"type {number} ({names[number]} in the fork {fork})"
    return f"type {number} (from a fork, or a later version)"
