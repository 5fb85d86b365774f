/* Starts a program on a Cortex-M. Text and the status that main returns reach the emulator through semihosting. */
#include "board.h"

extern uint32_t stack_top[], bss_start[], bss_end[];
int main(void);

typedef struct {
    uint32_t control, reload, current;
} timer;

static volatile timer *const system_timer = (volatile timer *)0xe000e010;
enum { LAST_TICK = 0xffffff, NANOSECONDS_A_TICK = 40 };

static void ask_the_host(uint32_t number, const void *about) {
    register uint32_t operation __asm__("r0") = number;
    register const void *argument __asm__("r1") = about;
    __asm__ volatile("bkpt 0xab" : "+r"(operation) : "r"(argument) : "memory");
}

void board_print(const char *text) {
    enum { WRITE_TEXT = 0x04 };
    ask_the_host(WRITE_TEXT, text);
}

uint32_t board_nanoseconds(void) { return (-system_timer->current & LAST_TICK) * NANOSECONDS_A_TICK; }

static _Noreturn void finish(int status) {
    enum { EXIT_WITH_STATUS = 0x20, APPLICATION_EXIT = 0x20026 };
    for (;;)
        ask_the_host(EXIT_WITH_STATUS, (const uint32_t[]){APPLICATION_EXIT, (uint32_t)status});
}

static void fault(void) { finish(99); }

void _start(void) {
    enum { COUNTING_PROCESSOR_CYCLES = 5 };
#ifdef __ARM_FP
    *(volatile uint32_t *)0xe000ed88 |= 0xf << 20; /* Switches the floating-point unit on. */
    __asm__ volatile("dsb; isb");
#endif
    for (volatile uint32_t *word = bss_start; word < bss_end; word++)
        *word = 0;
    system_timer->reload = LAST_TICK;
    system_timer->control = COUNTING_PROCESSOR_CYCLES;
    finish(main());
}

__attribute__((section(".vectors"), used)) static const void *const vectors[] = {stack_top, _start, fault, fault};
