"""Named lists of shapes: the families that we measure, and those of well-known models."""

from vk_sdpa.cases import Case


def _cases(*shapes: str) -> list[Case]:
    return [Case.parse(shape) for shape in shapes]


def _decoder(
    heads: str,
    *head_dims: int | str,
    contexts: tuple[int, ...] = (512, 1024, 2048, 4096),
    prompts: tuple[int, ...] = (128, 512, 2048),
) -> list[Case]:
    lengths = [f"1x{keys}" for keys in contexts] + [f"{tokens}x{tokens}" for tokens in prompts]
    return _cases(*(f"1,{heads},{each},{dim},causal" for dim in head_dims for each in lengths))


def _latent(heads: int) -> list[Case]:
    """Decoding absorbs the latent projections into q, which leaves one wide KV head."""
    decode = _decoder(f"{heads}/1", "576/512", prompts=())
    return decode + _decoder(f"{heads}/{heads}", "192/128", contexts=())


SUITES: dict[str, list[Case]] = {
    "decode": _cases(
        "1,32/8,1x512,128",
        "1,32/8,1x4096,128",
        "1,32/8,1x32768,128",
        "1,32/8,1x131072,128",
        "16,32/8,1x4096,128",
        "1,32/8,1x4096,64",
        "1,32/8,1x32768,64",
        "1,8/2,1x16384,128",
    ),
    "int8": _cases("1,32/8,1x32768,128,int8"),
    "few-queries": _cases("1,32/8,8x8192,128,causal"),
    "prefill": _cases(
        "1,30/30,4224x4224,128",
        "1,30/30,2048x2048,128,causal",
        "1,32/8,4096x4096,128,causal",
        "1,32/8,512x512,128,causal",
        "1,32/8,2048x2048,64,causal",
    ),
    "odd-heads": _cases(
        "1,1/1,16384x16384,512",
        "1,8/4,2048x2048,256,causal",
        "8,12/12,197x197,64",
        "1,8/8,4096x4096,40",
    ),
    "small-heads": _cases(
        "25088,4/4,8x8,8",
        "25088,4/4,8x8,16",
        "25088,4/4,16x16,8",
        "25088,4/4,16x16,16",
    ),
    "no-matrix": _cases(
        "1,30/30,4224x4224,128",
        "1,30/30,2048x2048,128,causal",
        "1,32/8,4096x4096,128,causal",
        "1,32/8,8x8192,128,causal",
    ),
}
NO_MATRIX_SUITE = "no-matrix"  # runs with the device's matrix units switched off

# Shapes only: windows, softcaps and sinks do not bear on which config is chosen.
MODELS: dict[str, list[Case]] = {
    "llama-3.2-1b": _decoder("32/8", 64),
    "llama-3.2-3b": _decoder("24/8", 128),
    "llama-3.1-8b": _decoder("32/8", 128),
    "qwen2.5-0.5b": _decoder("14/2", 64),
    "qwen2.5-1.5b": _decoder("12/2", 128),
    "qwen3-0.6b": _decoder("16/8", 128),
    "qwen3-1.7b": _decoder("16/8", 128),
    "qwen3-4b": _decoder("32/8", 128),
    "qwen3.5-0.8b": _decoder("8/2", 256),
    "qwen3.5-2b": _decoder("8/2", 256),
    "gemma-2-2b": _decoder("8/4", 256),
    "gemma-3-1b": _decoder("4/1", 256),
    "gemma-4": _decoder("8/4", 256, 512),
    "phi-3-mini": _decoder("32/32", 96),
    "phi-4-mini": _decoder("24/8", 128),
    "smollm2-135m": _decoder("9/3", 64),
    "gpt-oss": _decoder("64/8", 64),
    "deepseek-v3": _latent(128),
    "deepseek-v2-lite": _latent(16),
    "whisper-tiny": _cases("1,6/6,1500x1500,64", "1,6/6,1x1500,64"),
    "vit-b": _cases("1,12/12,197x197,64", "8,12/12,197x197,64"),
    "sd-1.5": [
        Case.parse(f"2,8/8,{queries}x{keys},{dim}")
        for queries, dim in ((4096, 40), (1024, 80), (256, 160))
        for keys in (queries, 77)
    ],
    "flux.1": _cases("1,24/24,4608x4608,128"),
    "z-image": _cases("1,30/30,4224x4224,128"),
    "vae": _cases("1,1/1,16384x16384,512"),
    "tnt-s": _cases("25088,4/4,16x16,6"),
}

# What ExecuTorch's test_sdpa benchmark runs: Llama 3.2 1B, Qwen3 0.6B and Phi-4-mini, and then
# its small f32 cases.
EXECUTORCH: list[Case] = [
    case
    for heads, dim in (("32/8", 64), ("16/8", 128), ("24/8", 128))
    for case in _decoder(heads, dim, contexts=(512, 1024, 4096), prompts=(128, 512))
] + _cases(*(f"1,8/2,1x32,{dim},causal,f32" for dim in (64, 128, 4)), "1,8/2,16x16,64,causal,f32")
