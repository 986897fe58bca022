"""llvmlite's IR builder, with the few conveniences that the compiler and the runtime share."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir

Value = Any  # llvmlite has no type annotations.

I1, I8, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
F32, PTR, VOID = ir.FloatType(), ir.PointerType(), ir.VoidType()
NULL = PTR(None)


class Builder(ir.IRBuilder):
    """Builds the body of one new function."""

    def __init__(
        self, module: ir.Module, name: str, result: Any, parameters: Sequence[Any], *, public: bool
    ) -> None:
        function = ir.Function(module, ir.FunctionType(result, parameters), name)
        function.attributes.add("nounwind")
        if not public:
            function.linkage = "internal"
        super().__init__(function.append_basic_block())
        self.args = function.args

    def at(self, pointer: Value, offset: int | Value, element: Any = I8) -> Value:
        """The address so many elements, by default bytes, past ``pointer``."""
        if isinstance(offset, int):
            if offset == 0:
                return pointer
            offset = I64(offset)
        return self.gep(pointer, [offset], source_etype=element)

    def read(self, pointer: Value, offset: int | Value = 0, kind: Any = PTR) -> Value:
        return self.load(self.at(pointer, offset), typ=kind)

    def write(self, pointer: Value, offset: int | Value, value: Value) -> None:
        self.store(value, self.at(pointer, offset))

    def local(self, size: int) -> Value:
        """So many bytes of stack."""
        with self.goto_entry_block():
            memory = self.alloca(I64, -(-size // 8))
        memory.type = PTR
        return memory

    def invoke(self, name: str, result: Any, *args: Value) -> Value:
        """Calls a function by name, declaring it if the module has none."""
        function = self.module.globals.get(name) or ir.Function(
            self.module, ir.FunctionType(result, [arg.type for arg in args]), name
        )
        return self.call(function, args)

    def invoke_pointer(self, slot: Value, result: Any, *args: Value) -> Value:
        """Calls the function whose address is stored at ``slot``."""
        kind = ir.FunctionType(result, [arg.type for arg in args]).as_pointer()
        return self.call(self.load(slot, typ=kind), args)

    @contextlib.contextmanager
    def forever(self) -> Iterator[tuple[Value, Value]]:
        """A loop. Yields its 64-bit counter, and the block to hand to ``leave_if``."""
        entry, body, after = self.block, self.append_basic_block(), self.append_basic_block()
        self.branch(body)
        self.position_at_end(body)
        counter = self.phi(I64)
        counter.add_incoming(I64(0), entry)
        yield counter, after
        counter.add_incoming(self.add(counter, I64(1)), self.block)
        self.branch(body)
        self.position_at_end(after)

    def leave_if(self, condition: Value, after: Value) -> None:
        rest = self.append_basic_block()
        self.cbranch(condition, after, rest)
        self.position_at_end(rest)

    @contextlib.contextmanager
    def repeat(self, count: Value) -> Iterator[Value]:
        with self.forever() as (counter, after):
            self.leave_if(self.icmp_signed(">=", counter, count), after)
            yield counter
