/* Gathers the .cu files' static variables, which are their __shared__ ones, for the scheduler to poison. */
SECTIONS {
  .emulated_shared (NOLOAD) : ALIGN(16) {
    HIDDEN(static_shared_begin = .);
    *.cu.o(.bss .bss.*)
    . = ALIGN(16);
    HIDDEN(static_shared_end = .);
  }
} INSERT AFTER .bss;
