"""Which config suits which problem on which device. records.py says how a row is scored."""

from vk_sdpa.planning.records import over, row

DEFAULT = "a default"
H100 = "measured on an H100"
H200 = "measured on an H200"
FROM_H100 = "borrowed from an H100"
SPLIT_BEATS_TILED = "borrowed from an H100, where split on matrix units is faster than tiled"
EXECUTORCH = "borrowed from ExecuTorch, which timed both variants on this vendor's GPUs"
ONEDNN = "borrowed from oneDNN, which timed its own small tile on these GPUs"
NO_SPILLS = "compiles without spills on Mesa's driver; not timed"
TILED_SPILLS = "tiled spills here on Mesa's driver, and split does not; not timed"
QUICK_TO_COMPILE = "a default: lavapipe takes seconds to compile larger blocks"

NVIDIA = {"vendor": "nvidia"}
NVIDIA_MATRIX = {**NVIDIA, "matrix_units": True, "f32": False}
NVIDIA_DECODE = {**NVIDIA_MATRIX, "few_rows": True}
NVIDIA_THIN = {**NVIDIA_MATRIX, "thin_q": True}
NVIDIA_F32_DECODE = {**NVIDIA, "f32": True, "few_rows": True}
NVIDIA_F32_THIN = {**NVIDIA, "f32": True, "thin_q": True}
TILE_16X64 = "tiled,workgroup=128,block_q=16,block_kv=64,block_d=32,team=32"
TILE_16X64_WIDE = "tiled,workgroup=256,block_q=16,block_kv=64,block_d=64,team=64"
TILE_16X128 = "tiled,workgroup=256,block_q=16,block_kv=128,block_d=16,team=64"
TILE_16X256 = "tiled,workgroup=512,block_q=16,block_kv=256,block_d=32,team=128"
TILE_24X32 = "tiled,workgroup=96,block_q=24,block_kv=32,block_d=64,team=16"
TILE_24X64 = "tiled,workgroup=192,block_q=24,block_kv=64,block_d=32,team=32"
TILE_32X32 = "tiled,workgroup=128,block_q=32,block_kv=32,block_d=64,team=16"
TILE_32X32_SHALLOW = "tiled,workgroup=128,block_q=32,block_kv=32,block_d=32,team=16"
TILE_32X64 = "tiled,workgroup=256,block_q=32,block_kv=64,block_d=64,team=32"
TILE_32X64_WIDE = "tiled,workgroup=512,block_q=32,block_kv=64,block_d=64,team=64"
TILE_48X64 = "tiled,workgroup=384,block_q=48,block_kv=64,block_d=32,team=32"
TILE_64X32 = "tiled,workgroup=128,block_q=64,block_kv=32,block_d=32,team=8"
TILE_64X64 = "tiled,workgroup=256,block_q=64,block_kv=64,block_d=32,team=16"
TILE_64X128 = "tiled,workgroup=256,block_q=64,block_kv=128,block_d=32,team=32"
TILE_96X64 = "tiled,workgroup=384,block_q=96,block_kv=64,block_d=32,team=16"
TILE_128X64 = "tiled,workgroup=256,block_q=128,block_kv=64,block_d=32,team=16"

# fmt: off
TABLE = (
    # Any device
    row("general", "tiled", DEFAULT),
    row("small", "small", FROM_H100,
        tiny=True),
    row("decode", "decode:base", DEFAULT,
        few_rows=True),
    row("few-queries", "decode:base", FROM_H100,
        thin_q=True, rows=(1, 32)),
    row("matrix", "matrix", FROM_H100,
        matrix_units=True, head_dim=(1, 256)),
    row("matrix-large-group", "matrix", FROM_H100,
        matrix_units=True, few_rows=True, head_dim=(1, 256), rows=(9, None)),
    row("split", "split", FROM_H100,
        head_dim=(257, None), rows=(33, None)),

    # NVIDIA. Tuned on real models' heads, at random lengths and batch sizes
    row("nvidia-decode", "decode:tile2,fill=2", H100,
        vendor="nvidia", few_rows=True),
    row("nvidia-few-queries", "decode:tile2,fill=2", H100,
        vendor="nvidia", thin_q=True, rows=(1, 64)),
    row("nvidia-small", "small,workgroup=64", H100,
        vendor="nvidia", tiny=True),

    # NVIDIA, decoding on matrix units
    row("nvidia-decode-128", "decode:matrix,workgroup=256,block_kv=128,fill=1", H100,
        **NVIDIA_DECODE, head_dim=(1, 128), rows=(1, 16)),
    row("nvidia-decode-64-long", "decode:matrix,workgroup=256,block_kv=128,fill=2", H100,
        **NVIDIA_DECODE, head_dim=(1, 64), rows=(1, 16), keys=over(512), scores=over(1 << 19)),
    row("nvidia-decode-int8", "decode:matrix,workgroup=256,block_kv=256,fill=1", H100,
        **NVIDIA_DECODE, head_dim=(1, 128), rows=(1, 16), quantized=True, scores=over(1 << 15)),
    row("nvidia-decode-128-keys", "decode:matrix,workgroup=128,block_kv=128,fill=1", H100,
        **NVIDIA_DECODE, head_dim=(1, 128), keys=(1, 128), scores=(1, 1 << 17)),
    row("nvidia-decode-256-keys", "decode:matrix,workgroup=256,block_kv=256,fill=1", H100,
        **NVIDIA_DECODE, head_dim=(1, 128), keys=(1, 256), scores=(1, 1 << 17)),
    row("nvidia-decode-pairs", "decode:tile2,fill=2", H100,
        **NVIDIA_DECODE, head_dim=(1, 128), rows=(1, 2), scores=(1, 1 << 15)),
    row("nvidia-decode-pairs-short", "decode:tile2,fill=2", H100,
        **NVIDIA_DECODE, head_dim=(1, 128), rows=(1, 2), keys=(1, 256)),
    row("nvidia-decode-pairs-long", "decode:tile2,workgroup=256,fill=2", H100,
        **NVIDIA_DECODE, head_dim=(65, 256), rows=(1, 2), scores=((1 << 15) + 1, 1 << 20)),
    row("nvidia-decode-brief", "decode:tile2,block_q=2,fill=2", H100,
        **NVIDIA_DECODE, head_dim=(1, 256), scores=(1, 1 << 15)),
    row("nvidia-decode-256", "decode:tile2,fill=2", H100,
        **NVIDIA_DECODE, head_dim=(129, 256), rows=(1, 8)),
    row("nvidia-decode-256-group", "decode:matrix,workgroup=256,block_kv=64,team=128,fill=1", H100,
        **NVIDIA_DECODE, head_dim=(129, 256), rows=(3, 16), scores=((1 << 15) + 1, 1 << 17)),
    row("nvidia-decode-256-group-long", "decode:matrix,workgroup=128,block_kv=32,team=64,fill=2",
        H100, **NVIDIA_DECODE, head_dim=(129, 256), rows=(3, 16), scores=over(1 << 17)),
    row("nvidia-decode-wide", "decode:tile2,fill=2", H100,
        **NVIDIA_DECODE, head_dim=over(256)),
    row("nvidia-decode-wide-brief", "decode:non_gqa,fill=2", H100,
        **NVIDIA_DECODE, head_dim=over(128), keys=(1, 2048), scores=(1, 1 << 14)),
    row("nvidia-decode-wide-group", "decode:matrix,workgroup=256,block_kv=32,team=128,fill=1", H100,
        **NVIDIA_DECODE, head_dim=over(256), rows=over(2), scores=over(1 << 16)),
    row("nvidia-latent-brief", "decode:base,workgroup=256,block_q=2,fill=1", H100,
        **NVIDIA_DECODE, head_dim=over(512), scores=(1, 1 << 16)),

    # NVIDIA, a few queries on matrix units
    row("nvidia-thin", "matrix,workgroup=128,block_kv=32,fill=2", H100,
        **NVIDIA_THIN, head_dim=(1, 192)),
    row("nvidia-thin-32-rows", "matrix,workgroup=64,block_kv=32,fill=2", H100,
        **NVIDIA_THIN, head_dim=(1, 128), rows=(1, 32)),
    row("nvidia-thin-16-rows", "decode:matrix,workgroup=256,block_kv=128,fill=1", H200,
        **NVIDIA_THIN, head_dim=(1, 128), rows=(1, 16), scores=over(1 << 18)),
    row("nvidia-thin-64-long", "matrix,workgroup=128,block_kv=64,fill=2", H100,
        **NVIDIA_THIN, head_dim=(1, 64), scores=over(1 << 22)),
    row("nvidia-thin-brief", "decode:matrix,workgroup=256,block_q=8,block_kv=128,fill=1", H100,
        **NVIDIA_THIN, head_dim=(1, 128), all_rows=(1, 1024), scores=(1, 1 << 19)),
    row("nvidia-thin-short", "decode:matrix,workgroup=128,block_kv=128,fill=1", H100,
        **NVIDIA_THIN, head_dim=(1, 128), all_rows=(1, 4096), keys=(1, 512)),
    row("nvidia-thin-wide-brief", "decode:base,workgroup=256,block_q=2,fill=1", H100,
        **NVIDIA_THIN, head_dim=over(128), scores=(1, 1 << 15)),
    row("nvidia-thin-wide-short", "decode:non_gqa,workgroup=256,fill=1", H100,
        **NVIDIA_THIN, head_dim=over(128), keys=(1, 256), scores=(1, 1 << 14)),
    row("nvidia-thin-256", "decode:matrix,workgroup=256,block_kv=64,team=128,fill=1", H100,
        **NVIDIA_THIN, head_dim=(193, 256)),
    row("nvidia-thin-256-long", "decode:matrix,workgroup=128,block_kv=32,team=64,fill=2", H100,
        **NVIDIA_THIN, head_dim=(193, 256), rows=(1, 32), scores=over(1 << 19)),
    row("nvidia-thin-256-many", "matrix,workgroup=128,block_kv=32,block_v=128,fill=1", H100,
        **NVIDIA_THIN, head_dim=(193, 256), rows=over(32), scores=((1 << 18) + 1, 1 << 19)),
    row("nvidia-thin-256-many-long", "matrix,workgroup=128,block_kv=16,block_d=64,fill=1", H100,
        **NVIDIA_THIN, head_dim=(193, 256), rows=over(32), scores=over(1 << 19)),
    row("nvidia-thin-512", "decode:matrix,workgroup=256,block_kv=32,team=128,fill=1", H100,
        **NVIDIA_THIN, head_dim=over(256)),
    row("nvidia-thin-split", "split,workgroup=256,team=4,matrix_n=16,fill=1", H100,
        **NVIDIA_THIN, head_dim=over(256), rows=over(256), scores=over(1 << 21)),

    # NVIDIA, prefill on matrix units
    row("nvidia-matrix", "matrix,workgroup=128,block_kv=48,fill=1", H100,
        **NVIDIA_MATRIX, head_dim=(1, 128)),
    row("nvidia-matrix-64-few", "matrix,workgroup=256,block_kv=128,fill=2", H100,
        **NVIDIA_MATRIX, head_dim=(49, 64), rows=over(2048), all_rows=(1, 49152), keys=over(1024)),
    row("nvidia-matrix-64-long", "matrix,workgroup=128,block_q=128,block_kv=64,fill=2", H100,
        **NVIDIA_MATRIX, head_dim=(1, 64), rows=over(128), keys=over(1024)),
    row("nvidia-matrix-128-many", "matrix,workgroup=256,block_kv=64,fill=1", H100,
        **NVIDIA_MATRIX, head_dim=(65, 128), rows=over(64), all_rows=over(24576)),
    row("nvidia-matrix-many", "matrix,workgroup=128,block_kv=32,fill=1", H100,
        **NVIDIA_MATRIX, head_dim=(1, 128), rows=over(1024), all_rows=over(16384)),
    row("nvidia-matrix-256", "matrix,workgroup=128,block_kv=32,block_v=128,fill=1", H100,
        **NVIDIA_MATRIX, head_dim=(129, 256)),
    row("nvidia-matrix-192-many", "matrix,workgroup=256,block_kv=48,block_v=128,fill=1", H100,
        **NVIDIA_MATRIX, head_dim=(129, 192), rows=over(256)),
    row("nvidia-matrix-256-many", "matrix,workgroup=256,block_kv=32,block_v=128,fill=2", H100,
        **NVIDIA_MATRIX, head_dim=(193, 256), rows=over(2048)),
    row("nvidia-matrix-wide", "matrix,workgroup=256,block_kv=16,block_v=128,fill=2", H100,
        **NVIDIA_MATRIX, head_dim=over(256)),
    row("nvidia-split", "split,workgroup=256,team=4,matrix_n=16,fill=1", H100,
        **NVIDIA_MATRIX, head_dim=over(256), scores=over(1 << 23)),

    # NVIDIA, decoding in f32
    row("nvidia-f32-decode-short", "decode:non_gqa,workgroup=512,block_kv=256,fill=1", H100,
        **NVIDIA_F32_DECODE, head_dim=(1, 64), keys=(1, 256), all_rows=(1, 12),
        scores=(1, 1 << 12)),
    row("nvidia-f32-decode-small-group", "decode:base,team=8,fill=1", H100,
        **NVIDIA_F32_DECODE, head_dim=(33, 64), rows=(3, 4), scores=((1 << 13) + 1, 1 << 18)),
    row("nvidia-f32-decode-group", "decode:tile2,block_q=4,fill=2", H100,
        **NVIDIA_F32_DECODE, head_dim=(1, 64), rows=over(4), scores=((1 << 16) + 1, 1 << 19)),
    row("nvidia-f32-decode-group-brief", "decode:tile2,block_q=2,fill=2", H100,
        **NVIDIA_F32_DECODE, head_dim=(1, 256), rows=over(4), scores=(1, 1 << 16)),
    row("nvidia-f32-decode-128", "decode:base,team=16,fill=2", H100,
        **NVIDIA_F32_DECODE, head_dim=(65, 128)),
    row("nvidia-f32-decode-brief", "decode:non_gqa,fill=2", H100,
        **NVIDIA_F32_DECODE, head_dim=(1, 256), scores=(1, 1 << 14)),
    row("nvidia-f32-decode-256", "decode:base,workgroup=256,fill=1", H100,
        **NVIDIA_F32_DECODE, head_dim=(129, 256)),
    row("nvidia-f32-decode-wide", "decode:non_gqa,workgroup=256,fill=1", H100,
        **NVIDIA_F32_DECODE, head_dim=over(256)),
    row("nvidia-f32-decode-512-long", "decode:base,workgroup=256,block_q=2,fill=1", H100,
        **NVIDIA_F32_DECODE, head_dim=(257, 512), scores=over(1 << 17)),
    row("nvidia-f32-latent-brief", f"{TILE_16X64_WIDE},fill=1", H100,
        **NVIDIA_F32_DECODE, head_dim=over(512), scores=((1 << 16) + 1, 1 << 17)),
    row("nvidia-f32-latent", f"{TILE_16X128},fill=1", H100,
        **NVIDIA_F32_DECODE, head_dim=over(512), scores=((1 << 17) + 1, 1 << 18)),
    row("nvidia-f32-latent-long", f"{TILE_16X256},fill=1", H100,
        **NVIDIA_F32_DECODE, head_dim=over(512), scores=over(1 << 18)),
    row("nvidia-f32-latent-many", f"{TILE_32X64},fill=1", H100,
        **NVIDIA_F32_DECODE, head_dim=over(512), rows=over(16), scores=over(1 << 17)),

    # NVIDIA, a few queries in f32
    row("nvidia-f32-thin", f"{TILE_32X32},fill=3", H100,
        **NVIDIA_F32_THIN, head_dim=(1, 128)),
    row("nvidia-f32-thin-64-many", f"{TILE_64X32},fill=2", H100,
        **NVIDIA_F32_THIN, head_dim=(1, 64), rows=over(32)),
    row("nvidia-f32-thin-shortest", "decode:non_gqa,workgroup=256,fill=1", H100,
        **NVIDIA_F32_THIN, head_dim=(1, 512), keys=(1, 256), scores=(1, 1 << 14)),
    row("nvidia-f32-thin-short", "decode:base,workgroup=256,block_q=2,fill=1", H100,
        **NVIDIA_F32_THIN, head_dim=(1, 512), keys=(1, 4096), scores=(1, 1 << 16)),
    row("nvidia-f32-thin-64-brief", "decode:tile2,block_q=4,fill=2", H100,
        **NVIDIA_F32_THIN, head_dim=(1, 64), scores=(1, 1 << 20)),
    row("nvidia-f32-thin-128-brief", "decode:base,block_q=4,team=16,fill=2", H100,
        **NVIDIA_F32_THIN, head_dim=(65, 128), scores=(1, 1 << 19)),
    row("nvidia-f32-thin-12-rows", "decode:base,team=16,fill=2", H100,
        **NVIDIA_F32_THIN, head_dim=(65, 128), rows=(1, 12), scores=over(1 << 18)),
    row("nvidia-f32-thin-64-24-rows", f"{TILE_24X32},fill=4", H100,
        **NVIDIA_F32_THIN, head_dim=(1, 64), rows=(17, 24), scores=over(1 << 20)),
    row("nvidia-f32-thin-24-rows", f"{TILE_24X64},fill=2", H100,
        **NVIDIA_F32_THIN, head_dim=(65, 128), rows=(17, 24), scores=over(5 << 18)),
    row("nvidia-f32-thin-under-a-tile", "decode:base,team=16,fill=2", H200,
        **NVIDIA_F32_THIN, head_dim=(65, 128), rows=(13, 22), scores=over(1 << 19)),
    row("nvidia-f32-thin-256", "decode:base,workgroup=256,fill=1", H100,
        **NVIDIA_F32_THIN, head_dim=(129, 256)),
    row("nvidia-f32-thin-256-many", f"{TILE_64X64},fill=1", H200,
        **NVIDIA_F32_THIN, head_dim=(129, 256), rows=over(48), scores=over(1 << 19)),
    row("nvidia-f32-thin-256-tall", f"{TILE_64X64},fill=1", H100,
        **NVIDIA_F32_THIN, head_dim=(129, 256), rows=over(32)),
    row("nvidia-f32-thin-256-brief", "decode:base,block_q=4,fill=2", H100,
        **NVIDIA_F32_THIN, head_dim=(129, 256), all_rows=(1, 384), scores=(1, 1 << 20)),
    row("nvidia-f32-thin-256-32-rows", f"{TILE_32X64_WIDE},fill=1", H100,
        **NVIDIA_F32_THIN, head_dim=(193, 256), rows=(29, 32), scores=over(1 << 21)),
    row("nvidia-f32-thin-48-rows", f"{TILE_48X64},fill=1", H100,
        **NVIDIA_F32_THIN, head_dim=(65, 256), rows=(33, 48), scores=over(1 << 19)),
    row("nvidia-f32-thin-wide", "decode:base,workgroup=256,block_q=2,fill=1", H100,
        **NVIDIA_F32_THIN, head_dim=over(256)),
    row("nvidia-f32-thin-wide-few", "decode:base,workgroup=256,block_q=2,fill=2", H200,
        **NVIDIA_F32_THIN, head_dim=(257, 512), rows=(1, 10), scores=over(1 << 18)),
    row("nvidia-f32-thin-wide-16-rows", f"{TILE_16X128},fill=1", H100,
        **NVIDIA_F32_THIN, head_dim=over(256), rows=(11, 16), scores=over(1 << 17)),
    row("nvidia-f32-thin-wide-24-rows", f"{TILE_24X64},fill=1", H100,
        **NVIDIA_F32_THIN, head_dim=over(256), rows=(17, 24), scores=over(1 << 17)),
    row("nvidia-f32-thin-wide-48-rows", f"{TILE_24X64},fill=1", H100,
        **NVIDIA_F32_THIN, head_dim=over(256), rows=(33, 48), scores=over(1 << 17)),
    row("nvidia-f32-thin-latent-short", "decode:non_gqa,fill=2", H100,
        **NVIDIA_F32_THIN, head_dim=over(512), scores=(1, 1 << 16)),
    row("nvidia-f32-thin-latent-brief", f"{TILE_16X64_WIDE},fill=1", H100,
        **NVIDIA_F32_THIN, head_dim=over(512), scores=((1 << 16) + 1, 1 << 17)),
    row("nvidia-f32-thin-split", "split,workgroup=256,block_q=128,block_d=16,fill=2", H100,
        **NVIDIA_F32_THIN, head_dim=over(256), all_rows=over(1024), scores=over(1 << 20)),
    row("nvidia-f32-thin-split-many", "split,workgroup=256,block_q=128,block_d=16,fill=2", H100,
        **NVIDIA_F32_THIN, head_dim=over(256), rows=over(512), scores=over(1 << 21)),
    row("nvidia-f32-thin-wide-long", f"{TILE_32X64},fill=1", H100,
        **NVIDIA_F32_THIN, head_dim=over(256), rows=over(10), scores=over(1 << 17)),

    # NVIDIA, prefill in f32 or without matrix units
    row("nvidia-f32-brief", "decode:base,workgroup=128,block_q=4,fill=2", H200,
        **NVIDIA, f32=True, head_dim=(17, 256), all_rows=(1, 4096), scores=(1, 1 << 19)),
    row("nvidia-tiled-thin", f"{TILE_32X32},fill=2", H100,
        **NVIDIA, thin_q=True, f32=False, head_dim=(65, 128), rows=(17, 64), scores=over(1 << 19)),
    row("nvidia-tiled", f"{TILE_64X64},fill=2", H100,
        **NVIDIA, head_dim=over(16)),
    row("nvidia-tiled-64", f"{TILE_64X32},fill=4", H100,
        **NVIDIA, head_dim=(17, 96), rows=over(256)),
    row("nvidia-tiled-128", f"{TILE_128X64},fill=2", H100,
        **NVIDIA, head_dim=(97, 128), rows=over(1024)),
    row("nvidia-tiled-smallest", f"{TILE_16X64},fill=1", H100,
        **NVIDIA, head_dim=(17, 256), scores=(1, 1 << 18)),
    row("nvidia-tiled-brief", f"{TILE_32X32},fill=4", H100,
        **NVIDIA, head_dim=(17, 128), scores=(1, 1 << 22)),
    row("nvidia-tiled-brief-few", f"{TILE_32X32_SHALLOW},fill=4", H200,
        **NVIDIA, head_dim=(17, 96), rows=(1, 512), scores=((1 << 17) + 1, 1 << 21)),
    row("nvidia-tiled-brief-192", f"{TILE_32X32_SHALLOW},fill=2", H200,
        **NVIDIA, head_dim=(129, 192), rows=(1, 256), scores=((1 << 17) + 1, 1 << 21)),
    row("nvidia-tiled-brief-96", f"{TILE_64X32},fill=2", H200,
        **NVIDIA, head_dim=(65, 96), rows=(513, 1024), scores=((1 << 19) + 1, 1 << 22)),
    row("nvidia-tiled-long", f"{TILE_128X64},fill=4", H100,
        **NVIDIA, head_dim=(17, 128), rows=over(1024), scores=over(1 << 24)),
    row("nvidia-tiled-128-f32", f"{TILE_96X64},fill=2", H100,
        **NVIDIA, f32=True, head_dim=(97, 128), rows=over(1024), scores=over(1 << 22)),
    row("nvidia-tiled-wide-long", f"{TILE_64X128},fill=4", H100,
        **NVIDIA, head_dim=(129, 256), scores=over(1 << 23)),
    row("nvidia-split-f32", "split,workgroup=256,block_q=128,block_d=16", H100,
        **NVIDIA, head_dim=over(256), rows=(128, None), scores=over(1 << 22)),

    # Adreno
    row("adreno-decode", "decode:tile2", EXECUTORCH,
        vendor="qualcomm", few_rows=True),
    row("adreno-decode-group", "decode:tile2,block_q=4", NO_SPILLS,
        vendor="qualcomm", few_rows=True, rows=(5, None)),
    row("adreno-few-queries", "decode:tile2,block_q=4", NO_SPILLS,
        vendor="qualcomm", thin_q=True, rows=(9, 32)),
    row("adreno-tiled", "tiled,workgroup=256,team=16", NO_SPILLS,
        vendor="qualcomm", head_dim=(1, 64)),
    row("adreno-tiled-wide", "tiled,workgroup=256,block_kv=128,team=32", NO_SPILLS,
        vendor="qualcomm", head_dim=(65, 256)),
    row("adreno-split", "split", TILED_SPILLS,
        vendor="qualcomm", head_dim=(257, None)),

    # Mali
    row("mali-decode", "decode:base", EXECUTORCH,
        vendor="arm", few_rows=True),

    # Apple
    row("apple-decode-group", "decode:base,block_q=2", NO_SPILLS,
        vendor="apple", few_rows=True, rows=(3, None)),
    row("apple-few-queries", "decode:base,block_q=2", NO_SPILLS,
        vendor="apple", thin_q=True, rows=(9, 32)),
    row("apple-tiled", "tiled,workgroup=256,team=16", NO_SPILLS,
        vendor="apple", head_dim=(1, 64)),
    row("apple-tiled-wide", "tiled,workgroup=256,block_kv=128,block_v=128,team=32", NO_SPILLS,
        vendor="apple", head_dim=(65, 256)),

    # AMD. split serves the matrix units whose layout the matrix route cannot use
    row("amd-tiled", "tiled,workgroup=256,block_kv=64,team=16", NO_SPILLS,
        vendor="amd", head_dim=(65, 128), rows=(64, None)),
    row("amd-split", "split,matrix_n=16", SPLIT_BEATS_TILED,
        vendor="amd", rows=(256, None), keys=(256, None), f32=False),

    # Intel. Xe3 and Xe3p inherit from Xe2
    row("xe2-small", "small", ONEDNN,
        vendor="intel", architecture="xe2", tiny=True),
    row("xe3p-small", "small", ONEDNN,
        vendor="intel", architecture="xe2/xe3/xe3p", tiny=True),

    # Software drivers
    row("lavapipe-matrix", "matrix,block_kv=8", QUICK_TO_COMPILE,
        vendor="mesa", matrix_units=True, head_dim=(1, 256)),
    row("swiftshader-decode", "decode:base", DEFAULT,
        vendor="google", few_rows=True),
)
# fmt: on
