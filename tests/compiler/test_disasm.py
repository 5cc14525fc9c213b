from twinmac.compiler.disasm import disassemble
from twinmac.spec.isa import Opcode, Output, encode
from twinmac.spec.program import Label, Program


def test_fields_flags_registers_and_labels_read_as_text():
    code = [
        encode(Opcode.GEMM, flags=5, rows=2**16 - 64, argument_1=3, output=Output.RAW),
        encode(Opcode.CVO_ADD, length=0, argument_2=1, immediate=0xBFC0, wait_matrix=1),
        bytes(64),
    ]
    labels = [Label("q", 7), Label("q", 7), Label("head")]
    lines = [" ".join(line.split()) for line in disassemble(Program(b"".join(code), 0, labels))]
    assert lines == [
        "; layer 7 q",
        "0 GEMM flags=w_scale|bias rows=r3-64 output=RAW",
        "1 CVO_ADD length=r1 immediate=-1.5 wait_matrix=1",
        "; head",
        f"2 (no instruction: {'00' * 64})",
    ]
