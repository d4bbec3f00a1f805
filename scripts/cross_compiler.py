"""Stand in for an emulated Python's compiler process: make Arm code at this machine's speed.

`emulate.py arm --host-compiler` starts it, with a file that describes the emulated Python and the
pipe to answer on. The code is not byte for byte what an Arm machine would compile.
"""

import json
import sys
from pathlib import Path

import llvmlite.binding as llvm

from darkpy.jit import target


def main() -> None:
    sys.version, fields = json.loads(Path(sys.argv[1]).read_text())
    emulated = target.Target(*fields)._replace(checked=target.current().checked)
    target.current = lambda: emulated
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()

    from darkpy.jit import compiler_pool

    compiler_pool.serve(int(sys.argv[2]))


if __name__ == "__main__":
    main()
