"""Run by the Python in the compilers' own root: build the source on stdin, and print what became of each kernel."""

import ctypes
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

MARK = "\n// The next kernel\n"
CLANG = ["/usr/lib/llvm-21/bin/clang", "-x", "cl", "-cl-std=CL1.2"]


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{Path(command[0]).name} ended with {done.returncode}: {done.stdout}{done.stderr}")


def largest(pattern, text):
    return max(map(int, re.findall(pattern, text)), default=0)


def amd(chip, options):
    libraries = "--rocm-device-lib-path=/usr/lib/llvm-21/lib/clang/21/amdgcn/bitcode"
    run(*CLANG, *options, "-target", "amdgcn-amd-amdhsa", f"-mcpu={chip}", "-O3", libraries, "-S", "all.cl")
    parts = Path("all.s").read_text().split("; -- Begin function ")[1:]
    return {
        part.split()[0]: {
            "registers": largest(r"; (?:Total)?NumVgprs: (\d+)", part),
            "spilled": largest(r"; ScratchSize: (\d+)", part),
            "matrix": sorted(set(re.findall(r"v_wmma|v_mfma|v_dot4", part))),
        }
        for part in parts
        if ".amdhsa_kernel" in part
    }


def intel(chip, options):
    oldest, *_, newest = sorted(map(str, Path("/usr/bin").glob("ocloc-*")))
    naming = ["-output", "all", "-output_no_suffix"]
    run(newest, "compile", "-file", "all.cl", "-device", chip, "-options", " ".join(options), *naming)
    # The newest hands an old chip's compiling to the oldest, but not its disassembling.
    run(oldest if chip == "skl" else newest, "disasm", "-file", "all.bin", "-device", chip, "-dump", "parts")
    notes = re.split(r"\n(?:kernels_misc_info|functions)", Path("parts/.ze_info").read_text())[0]
    entries = {entry.split()[0]: entry for entry in notes.split("\n  - name:")[1:]}
    return {
        name: {
            "registers": largest(r"grf_count:\s+(\d+)", entry),
            "spilled": largest(r"(?:spill_size|private_size|usage:\s+\w+_space\s+size):\s+(\d+)", entry),
            "matrix": sorted(set(re.findall("dpas", Path(f"parts/.text.{name}.asm").read_text()))),
        }
        for name, entry in entries.items()
        if not name.startswith("Intel_Symbol")
    }


def spirv(chip, options):
    run(*CLANG, *options, "-target", "spir64", "-O0", "-emit-llvm", "-c", "all.cl")
    run("/usr/bin/llvm-spirv-21", "--spirv-max-version=1.2", "all.bc", "-o", "all.spv")
    run("/usr/bin/spirv-val", "--target-env", "opencl2.2", "all.spv")
    return {name: {"spilled": 0} for name in kernel_names()}


def mesa(driver, chip, options):
    """On a GPU that a preloaded library fakes inside the process."""
    shim = "amdgpu" if driver == "radeonsi" else driver
    settings = {
        "LD_PRELOAD": f"/usr/lib/x86_64-linux-gnu/lib{shim}_noop_drm_shim.so",
        "OCL_ICD_VENDORS": "/etc/OpenCL/vendors/rusticl.icd",
        "RUSTICL_ENABLE": driver,
        "MESA_SHADER_CACHE_DISABLE": "true",
        "FD_GPU_ID": chip.removeprefix("a"),
        "AMDGPU_GPU_ID": chip,
        "AGX_MESA_DEBUG": "shaderdb",
    }
    command = [sys.executable, __file__, "rusticl", " ".join(options)]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"rusticl ended with {done.returncode}: {done.stderr[-500:]}")
    found = json.loads(done.stdout.splitlines()[-1])
    # Asahi's answer leaves spills out, and its log names no kernel. So each is built alone, after a mark in the log.
    for part in done.stderr.split(MARK)[1:]:
        facts = found[part.split()[0]]
        facts["spilled"] = max(facts["spilled"], largest(r"(\d+) scratch,.* [1-9]\d*:\d+ spills", part))
    return found


def rusticl(options):
    library, handle = ctypes.CDLL("libOpenCL.so.1"), ctypes.c_void_p
    library.clCreateContext.restype = library.clCreateProgramWithSource.restype = library.clCreateKernel.restype = (
        handle
    )
    platform, device, size = handle(), handle(), ctypes.c_size_t
    library.clGetPlatformIDs(1, ctypes.byref(platform), None)
    if library.clGetDeviceIDs(platform, ctypes.c_uint64(0xFFFFFFFF), 1, ctypes.byref(device), None):
        sys.exit("it lists no device")
    context = handle(library.clCreateContext(None, 1, ctypes.byref(device), None, None, None))
    prelude, *sources = Path("all.cl").read_text().split(MARK)

    def ask(kernel, what):
        answer = ctypes.c_uint64()
        if library.clGetKernelWorkGroupInfo(kernel, device, what, size(8), ctypes.byref(answer), None):
            sys.exit("it has lost a kernel")
        return answer.value

    def build(name, text):
        print(MARK, name, file=sys.stderr, flush=True)
        source = ctypes.c_char_p((prelude + text).encode())
        program = handle(library.clCreateProgramWithSource(context, 1, ctypes.byref(source), None, None))
        if library.clBuildProgram(program, 1, ctypes.byref(device), options.encode(), None, None):
            log = ctypes.create_string_buffer(2**20)
            library.clGetProgramBuildInfo(program, device, 0x1183, size(len(log)), log, None)
            return {"error": log.value.decode()[:1000], "spilled": 0}
        kernel = handle(library.clCreateKernel(program, name.encode(), None))
        return {"most_items": ask(kernel, 0x11B0), "spilled": ask(kernel, 0x11B4)}

    return {name: build(name, text) for name, text in zip(kernel_names(), sources, strict=True)}


def kernel_names():
    return re.findall(r"\bvoid (\w+_[0-9a-f]{16})\(", Path("all.cl").read_text())


def main(compiler, chip, *options):
    if compiler == "rusticl":
        return rusticl(chip)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("all.cl").write_text(sys.stdin.read())
        if compiler in ("amd", "intel", "spirv"):
            return globals()[compiler](chip, options)
        return mesa(compiler, chip, options)


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
