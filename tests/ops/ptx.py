"""Runs the few PTX instructions that kernels have inline, which Triton's interpreter cannot."""

import re
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch


def _fma(dtype, *operands):
    a, b, c = (operand.int().view(dtype).double() for operand in operands)
    return (a * b + c).to(dtype).view(torch.int32).long()


def _lop3(a, b, c, table):
    rows = (row for row in range(8) if int(table[0]) >> row & 1)
    return sum((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)


def _prmt(low, high, selector):
    return sum(((high << 32 | low) >> 8 * (selector >> 4 * byte & 7) & 255) << 8 * byte for byte in range(4))


_INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "and.b32": torch.bitwise_and,
    "shl.b32": torch.bitwise_left_shift,
    "shr.u32": torch.bitwise_right_shift,
    "lop3.b32": _lop3,
    "prmt.b32": _prmt,
    "fma.rn.f16x2": partial(_fma, torch.float16),
    "fma.rn.bf16x2": partial(_fma, torch.bfloat16),
}


def run(program, *inputs):
    """`$0`, in the shape and dtype of the first input. Two neighbours share a register if they have 16 bits."""
    words = [each.contiguous().flatten().view(torch.int32).long() & 0xFFFFFFFF for each in inputs]
    registers = {f"${index}": word for index, word in enumerate(words, 1)}
    for statement in program.strip("{ };").split(";")[1:]:  # the first declares the registers
        name, target, *operands = re.split(r"[ ,]+", statement.strip())
        values = (
            torch.full_like(words[0], int(each, 0)) if each[0].isdigit() else registers[each] for each in operands
        )
        registers[target] = _INSTRUCTIONS[name](*values) & 0xFFFFFFFF
    return registers["$0"].int().view(inputs[0].dtype).view(inputs[0].shape)


def teach(interpreter):
    """Let the interpreter run `tl.inline_asm_elementwise` with one result."""

    def create_inline_asm(program, constraints, values, types, is_pure, pack):
        result = run(program, *(torch.from_numpy(np.array(value.data)) for value in values)).numpy()
        dtype = types[0].scalar
        handle = interpreter.TensorHandle(result.view(interpreter._get_np_dtype(dtype)), dtype)
        return SimpleNamespace(get_result=lambda _: handle)

    interpreter.interpreter_builder.create_inline_asm = create_inline_asm
