// A model of the instruction, for the assembler: each lane adds the product of its upper bfloat16
// values, then that of its lower ones. It uses two registers that the compiler is told to leave.
asm(R"(
.macro vdpbf16ps b, a, sum
  vpsrld $16, \a, %zmm30
  vpsrld $16, \b, %zmm31
  vpslld $16, %zmm30, %zmm30
  vpslld $16, %zmm31, %zmm31
  vfmadd231ps %zmm30, %zmm31, \sum
  vpslld $16, \a, %zmm30
  vpslld $16, \b, %zmm31
  vfmadd231ps %zmm30, %zmm31, \sum
.endm
)");
