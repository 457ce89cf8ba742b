"""Builds the CPU kernels: one source, compiled once for each instruction set. Needs no torch."""

import platform
import sys
from copy import copy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

SOURCES = Path("kernels/socrates_kernels/cpu")
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden"]
# Python builds extensions with -fwrapv, which hinders every loop that counts in an int.
FLAGS += ["-fno-wrapv"]
QUIET = ["-Wno-uninitialized"]  # GCC 12 warns of its own AVX-512 header.
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
INSTRUCTION_SETS = {"baseline": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = AVX2
    INSTRUCTION_SETS["avx512"] = [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", *QUIET]


class BuildKernels(build_ext):
    def build_extensions(self) -> None:
        self.parallel = True
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        # The copies share one object file's name, so each gets a folder of its own.
        builder = copy(self)
        builder.build_temp = str(Path(self.build_temp, extension.name))
        # On macOS a second OpenMP runtime beside torch's aborts the process.
        openmp = ["-fopenmp"] if sys.platform == "linux" else []
        flags = extension.extra_compile_args
        try:
            extension.extra_compile_args = flags + openmp
            extension.extra_link_args = openmp
            build_ext.build_extension(builder, extension)
        except CCompilerError:
            self.warn(f"building {extension.name} without OpenMP: it will use one thread")
            extension.extra_compile_args = flags
            extension.extra_link_args = []
            build_ext.build_extension(builder, extension)


setup(
    ext_modules=[
        Extension(
            f"socrates_kernels.cpu._{name}",
            sources=[str(SOURCES / "module.cpp")],
            depends=sorted(map(str, SOURCES.glob("*.h"))),
            define_macros=[("MODULE", f"_{name}"), ("Py_LIMITED_API", "0x030B0000")],
            extra_compile_args=FLAGS + flags,
            language="c++",
            py_limited_api=True,
            optional=True,  # With no compiler the package installs all the same, and runs on the oracle.
        )
        for name, flags in INSTRUCTION_SETS.items()
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
