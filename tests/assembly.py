"""Print the micro-kernel's assembly for another processor: `assembly.py PROCESSOR ARITHMETIC...`.

Kernels take their vector width on import, so this needs a process of its own.
"""

import sys

import llvmlite.binding as llvm

from darkpy.jit import target

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
PROCESSORS = {
    "znver3": target.Target(X86, "znver3", "", 8, 16, False),
    "alderlake": target.Target(X86, "alderlake", "+avxvnni", 8, 16, False),
    "znver5": target.Target(X86, "znver5", "+avx512vnni", 16, 32, False),
    "icelake-server": target.Target(X86, "icelake-server", "+avx512vnni", 16, 32, False),
    "cortex-a76": target.Target(ARM, "cortex-a76", "+dotprod", 4, 32, False),
}

if __name__ == "__main__":
    processor = PROCESSORS[sys.argv[1]]
    target.current = lambda: processor
    from darkpy.jit import compiler

    compiler.skip_numbas_own_code()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    for name in sys.argv[2:]:
        kernel = "darkpy.backends.cpu.kernels.matmul", "matmul", (name,)
        _, module, machine = compiler.optimised_module(*kernel, processor)
        print(machine.emit_assembly(module))
