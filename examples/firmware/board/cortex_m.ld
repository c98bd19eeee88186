/* 64 KiB of RAM, unless --defsym sets ram_size, and no heap: a program that needs more, or calls
 * malloc, does not link. */
MEMORY {
    FLASH (rx) : ORIGIN = 0, LENGTH = 512K
    RAM (rw) : ORIGIN = 0x20000000, LENGTH = DEFINED(ram_size) ? ram_size : 64K
}

ENTRY(reset)

SECTIONS {
    .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } > FLASH
    .ARM.exidx : { *(.ARM.exidx*) } > FLASH

    /* The stack comes first, so that an overflow runs out of RAM and not into data. */
    .stack (NOLOAD) : { stack_bottom = .; . += 4K; stack_top = .; } > RAM
    .data : { data_start = .; *(.data*) data_end = .; } > RAM AT > FLASH
    .bss (NOLOAD) : { bss_start = .; *(.bss*) *(COMMON) bss_end = .; } > RAM
    data_image = LOADADDR(.data);
}
