"""Executes the wave32 assembly that Triton compiles for RDNA 3, 3.5 and 4, with NumPy.

cases      what is executed, and the right answers. A new kernel joins here.
card       sends the package's launches to the compiler, and then to the emulator
compiler   Triton's AMD compiler, in a process of its own
kernel     decodes a kernel, and steps its waves from barrier to barrier
assembly   the text of instructions and operands
wave       a wave's registers, and the loads that it has yet to wait for
memory     global memory, the LDS (shared memory) and scratch, with their checks

The instructions are in control, scalar, vector, cross_lane, matrix and load_store. Their names
and meanings are those of AMD's instruction set manuals. docs/kernels.md says what is not modelled.
"""
