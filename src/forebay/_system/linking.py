"""Optimise a kernel and all that it calls once, together.

Left to itself, numba optimises every function and makes machine code for it, and then does both
again inside each caller, so a function five calls deep is compiled six times. A `_Library` only
keeps its function's LLVM code. When an address is first asked for, which happens only for the
outermost kernel, it links in everything that it reaches and runs numba's usual passes.
"""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

from llvmlite import binding as llvm
from numba.core.codegen import JITCodeLibrary


def _simplify(function: Any, codegen: Any) -> None:
    """Put variables in registers, and drop the needless reference counts that stop vectorising."""
    passes = llvm.create_new_function_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_instruction_combine_pass()
    passes.add_refprune_pass()
    passes.run(function, codegen._pass_builder())


class _Codegen:
    """numba's code generator, except that an environment waits until its code has an address."""

    def __init__(self, library: "_Library") -> None:
        self._library = library

    def __getattr__(self, name: str) -> Any:
        return getattr(self._library._codegen, name)

    def set_env(self, name: str, environment: Any) -> None:
        self._library.environments[name] = environment
        if self._library._finalized:
            self._library._codegen.set_env(name, environment)


class _Library(JITCodeLibrary):  # type: ignore[misc]
    """One function's LLVM code, and the libraries of the functions that it calls."""

    _linking_libraries: list[Any]

    def __init__(self, codegen: Any, name: str) -> None:
        super().__init__(codegen, name)
        self.environments: dict[str, Any] = {}
        self._modules: list[Any] = []
        self._callees: list[_Library] = []
        self._own_names: set[str] = set()
        self._callee_names: set[str] = set()

    @property
    def codegen(self) -> _Codegen:
        return _Codegen(self)

    def add_llvm_module(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout
        defined = [function for function in module.functions if not function.is_declaration]
        for function in defined:
            _simplify(function, self._codegen)
        self._own_names.update(f.name for f in defined if f.linkage == llvm.Linkage.external)
        self._modules.append(module)

    def add_linking_library(self, library: Any) -> None:
        if isinstance(library, _Library) and library._modules:
            self._callees.append(library)
        else:
            super().add_linking_library(library)

    def get_pointer_to_function(self, name: str) -> int:
        # numba asks every function for its Python wrapper, and a callee has none.
        if self._modules and name not in self._own_names:
            return 0
        return int(super().get_pointer_to_function(name))

    def _reached(self) -> list["_Library"]:
        """This library and all that it calls, each once."""
        found = [self]
        for library in found:
            found.extend(c for c in dict.fromkeys(library._callees) if c not in found)
        return found

    def finalize(self) -> None:
        reached = self._reached()
        for library in reached:
            for module in library._modules:
                self._final_module.link_in(module, preserve=True)
        self._linking_libraries = [other for each in reached for other in each._linking_libraries]
        self._callee_names = {name for each in reached[1:] for name in each._own_names}
        super().finalize()
        kept = {variable.name for variable in self._final_module.global_variables}
        for library in reached:
            for name in kept.intersection(library.environments):
                self._codegen.set_env(name, library.environments[name])

    def _optimize_final_module(self) -> None:
        # With this linkage LLVM drops a callee that was inlined everywhere. With `internal` it
        # would also inline every callee that has one caller, and hot loops would share registers.
        self._set_callees_linkage("linkonce_odr")
        super()._optimize_final_module()
        # Symbols are numbered by process, so those of kernels from two processes could clash.
        self._set_callees_linkage("internal")

    def _set_callees_linkage(self, linkage: str) -> None:
        for function in self._final_module.functions:
            if function.name in self._callee_names:
                function.linkage = linkage


@contextlib.contextmanager
def linking_once(codegen: Any) -> Iterator[None]:
    """Compile in this way inside the block, which must hold numba's compiler lock."""
    usual, collects = codegen._library_class, gc.isenabled()
    codegen._library_class = _Library
    # The compiler makes millions of objects, and each full collection also walks all of torch's.
    gc.disable()
    try:
        yield
    finally:
        codegen._library_class = usual
        if collects:
            gc.enable()
