"""Compiles the shaders to vk_sdpa/spirv. Run it with `make shaders` after any change here.

Beside the binaries it writes manifest.json, which tells Python the number of each specialization
constant and the fields of a Job, so that both are spelled out only in GLSL.
"""

import hashlib
import json
import re
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).parent
OUTPUT = SOURCES.parent / "vk_sdpa" / "spirv"

PLAIN = {"": []}
# SwiftShader compiles these three times faster when they are optimised for size.
WITH_SHUFFLES = {"": ["-Os"], "_shuffles": ["-DSHUFFLES"]}
BY_TYPE = {"_f16": ["-DSHUFFLES"], "_bf16": ["-DSHUFFLES", "-DBFLOAT"]}
# A macro makes another binary only where the device must have another capability.
BINARIES = {
    "copy": PLAIN,
    "survey": PLAIN,
    "small": PLAIN,
    "decode": WITH_SHUFFLES,
    "decode_matrix": BY_TYPE,
    "tiled": WITH_SHUFFLES,
    "merge": WITH_SHUFFLES,
    "pack": PLAIN,
    "weights": PLAIN,
    "product": {**PLAIN, **BY_TYPE},
    "matrix": BY_TYPE,
    "probe": BY_TYPE,
    "ceiling": {**PLAIN, "_f16": BY_TYPE["_f16"]},
}


def source_files() -> list[Path]:
    return sorted([*SOURCES.glob("*.comp"), *SOURCES.glob("include/*.glsl")])


def source_digest() -> str:
    text = "".join(path.read_text() for path in source_files()) + repr(BINARIES)
    return hashlib.sha256(text.encode()).hexdigest()


def constant_ids() -> dict[str, int]:
    text = "".join(path.read_text() for path in source_files())
    declared = re.findall(r"constant_id = (\d+)\) const \w+ (\w+)", text)
    ids = {name: int(number) for number, name in declared}
    if len(set(ids.values())) != len(declared):
        raise SystemExit(f"two specialization constants share a name or a number: {declared}")
    return ids


def job_fields() -> dict[str, str]:
    text = re.sub(r"//.*", "", (SOURCES / "include" / "job.glsl").read_text())
    (body,) = re.findall(r"uniform Job \{(.*?)\}", text, re.DOTALL)
    declarations = [re.findall(r"\w+", declaration) for declaration in body.split(";")[:-1]]
    return {name: kind for kind, *names in declarations for name in names}


def main(glslc: str) -> None:
    OUTPUT.mkdir(exist_ok=True)
    for kernel, variants in BINARIES.items():
        for suffix, macros in variants.items():
            source, binary = SOURCES / f"{kernel}.comp", OUTPUT / f"{kernel}{suffix}.spv"
            command = [glslc, "-O", "--target-env=vulkan1.1", *macros, source, "-o", binary]
            subprocess.run(command, check=True)
    manifest = {"digest": source_digest(), "constants": constant_ids(), "job": job_fields()}
    (OUTPUT / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
