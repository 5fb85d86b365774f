/* What a program can ask of the emulated board. */
#include <stdint.h>

void board_print(const char *text);

/* Since the program began. With `-icount shift=0`, the emulator takes a nanosecond for each instruction. */
uint32_t board_nanoseconds(void);
