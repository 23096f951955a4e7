// Embeds the compiled kernels, which gpu/launch.cpp hands to the driver.
asm(".pushsection .rodata\n"
    ".balign 64\n"
    ".globl shardwire_kernel_image\n"
    ".hidden shardwire_kernel_image\n"
    "shardwire_kernel_image:\n"
    ".incbin \"" SHARDWIRE_KERNEL_IMAGE
    "\"\n"
    ".popsection");
