/* libFuzzer's entry, for a library called `subject` that takes one vector of strings. fuzz_text.py builds it. */
#include "subject.c"

#include <stdlib.h>

enum { MOST_STRINGS = 4, MOST_BYTES = 16 << 20 };

static void *allocate_block(void *user, size_t bytes) { return malloc(bytes); }
static void release_block(void *user, void *block) { free(block); }

/* An arena would hide an overrun from ASan. Here each buffer is a block of exactly its size, and the heap of strings
 * moves whenever it grows, so that a stale pointer shows too. */
KILN_API kiln_status kiln_reserve(kiln_context *context, int number, int64_t bytes, int64_t kept) {
    kiln_slot *slot = &context->slots[number];
    void *block;
    if (bytes > MOST_BYTES || posix_memalign(&block, KILN_CACHE_LINE, (size_t)bytes)) return KILN_OUT_OF_MEMORY;
    if (kept) memcpy(block, slot->data, (size_t)kept);
    kiln_release_slot(context, slot);
    *slot = (kiln_slot){.data = block, .capacity = bytes, .block = block};
    return KILN_OK;
}

/* Two bytes that UTF-8 never has part the strings of a batch. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    subject_string strings[MOST_STRINGS];
    int count = 0;
    for (const char *at = (const char *)data, *const end = at + size, *mark;; at = mark + 2) {
        mark = count + 1 < MOST_STRINGS ? memmem(at, (size_t)(end - at), "\xfe\xfd", 2) : NULL;
        strings[count++] = (subject_string){at, (mark ? mark : end) - at};
        if (!mark) break;
    }
    subject_model *model;
    const subject_options options = {.threads = 1, .allocate = allocate_block, .release = release_block};
    if (subject_create(&options, &model)) abort();
    subject_serving_default_outputs outputs;
    subject_run_serving_default(model, &(subject_serving_default_inputs){{strings, {count}}}, &outputs);
    subject_destroy(model);
    return 0;
}
