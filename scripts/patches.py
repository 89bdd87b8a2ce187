"""Changes to llama.cpp's source. None changes its results, and slotwise does not rely on them."""

import sys
from pathlib import Path
from typing import NamedTuple


class Patch(NamedTuple):
    file: str
    old: str
    new: str

    def apply(self, tree: Path) -> None:
        file = tree / self.file
        text = file.read_text(encoding="utf-8")
        if text.count(self.old) != 1:
            sys.exit(f"A patch no longer fits: {file} must hold `{self.old}` once.")
        file.write_text(text.replace(self.old, self.new), encoding="utf-8")


ALL = [
    # The CPU's kernels copy their operands to a work buffer, which `new` aligns to 16 bytes only.
    # Unless it happens to start on a cache line, vector loads straddle two and prompts slow down.
    Patch(
        "ggml/src/ggml-cpu/ggml-cpu.cpp",
        "cpu_ctx->work_data = new uint8_t[cplan.work_size];",
        "cpu_ctx->work_data = new uint8_t[cplan.work_size + 63];",
    ),
    Patch(
        "ggml/src/ggml-cpu/ggml-cpu.cpp",
        "cplan.work_data = (uint8_t *)cpu_ctx->work_data;",
        "cplan.work_data = (uint8_t *)GGML_PAD((uintptr_t)cpu_ctx->work_data, 64);",
    ),
    # The CPU's attention works on tiles of 64 queries, and a part of one costs as much as a whole.
    # Threads' shares were cut across tiles, which multiplies the work of a short chunk of prompt.
    Patch(
        "ggml/src/ggml-cpu/ops.cpp",
        "        use_tiled &= (DV % f32_epr == 0);\n#endif\n",
        """        use_tiled &= (DV % f32_epr == 0);
#endif
        if (use_tiled && !disable_chunking) {
            const int64_t per_head = (neq1 + Q_TILE_SZ - 1) / Q_TILE_SZ;
            for (int64_t tile = ith; tile < per_head*neq2*neq3;
                    tile = ggml_threadpool_chunk_add(params->threadpool, 1)) {
                const int64_t head  = tile / per_head * neq1;
                const int64_t first = head + tile % per_head * Q_TILE_SZ;
                const int64_t end   = MIN(first + Q_TILE_SZ, head + neq1);
                ggml_compute_forward_flash_attn_ext_tiled(params, dst, first, end);
            }
            return;
        }
""",
    ),
    # GCC 12.2 believes that this reads eight bytes, and drops the rest of the tiles' configuration.
    # On a CPU with AMX, any batch on a quantized model then ends in an illegal instruction.
    Patch(
        "ggml/src/ggml-cpu/amx/mmq.cpp",
        "    _tile_loadconfig(&tc);",
        '    __asm__ volatile("" : : "r"(&tc) : "memory");\n    _tile_loadconfig(&tc);',
    ),
]
