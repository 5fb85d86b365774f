/* Starts a program on a Cortex-M, and gives what main returns to the emulator, through semihosting. */
#include <stdint.h>

extern uint32_t stack_top[], bss_start[], bss_end[];
int main(void);

static _Noreturn void finish(int status) {
    enum { EXIT_WITH_STATUS = 0x20, APPLICATION_EXIT = 0x20026 };
    const uint32_t reason[] = {APPLICATION_EXIT, (uint32_t)status};
    register uint32_t operation __asm__("r0") = EXIT_WITH_STATUS;
    register const uint32_t *argument __asm__("r1") = reason;
    for (;;)
        __asm__ volatile("bkpt 0xab" : : "r"(operation), "r"(argument) : "memory");
}

static void fault(void) { finish(99); }

void _start(void) {
#ifdef __ARM_FP
    *(volatile uint32_t *)0xe000ed88 |= 0xf << 20; /* Switches the floating-point unit on. */
    __asm__ volatile("dsb; isb");
#endif
    for (volatile uint32_t *word = bss_start; word < bss_end; word++)
        *word = 0;
    finish(main());
}

__attribute__((section(".vectors"), used)) static const void *const vectors[] = {stack_top, _start, fault, fault};
