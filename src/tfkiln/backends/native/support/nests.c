#include "nests.h"

#include "lanes.h"

/* The grains of the first `cut` loops are numbered in row-major order, and threads take ranges of those numbers. */
typedef struct {
    kiln_nest *nest;
    const kiln_argument *arguments;
    const kiln_parallel_loop *loops;
    int count, cut;
} nest_job;

static void run_whole_loops_from(int first, const nest_job *job, kiln_range *box) {
    for (int i = first; i < job->count; i++)
        box[i] = (kiln_range){0, job->loops[i].extent};
    job->nest(job->arguments, box);
}

static void run_grains(const kiln_thread *thread, const void *described, ptrdiff_t begin, ptrdiff_t end) {
    (void)thread;
    const nest_job *job = described;
    kiln_range box[KILN_MOST_PARALLEL_LOOPS];
    while (begin < end) {
        ptrdiff_t rest = begin;
        for (int i = job->cut - 1; i >= 0; i--) {
            const kiln_parallel_loop loop = job->loops[i];
            const ptrdiff_t grains = kiln_groups_of(loop.extent, loop.grain), first = rest % grains;
            const ptrdiff_t taken = i == job->cut - 1 ? kiln_least(grains - first, end - begin) : 1;
            box[i] = (kiln_range){first * loop.grain, kiln_least((first + taken) * loop.grain, loop.extent)};
            if (i == job->cut - 1) begin += taken;
            rest /= grains;
        }
        run_whole_loops_from(job->cut, job, box);
    }
}

KILN_API void kiln_run_nest(const kiln_thread *thread, kiln_nest *nest, const kiln_argument *arguments, int count,
                            const kiln_parallel_loop *loops, double cycles) {
    nest_job job = {nest, arguments, loops, count, 0};
    const int threads = kiln_threads_for(thread, cycles);
    ptrdiff_t grains = 1;
    /* Inner loops are cut only if the outer ones cannot be shared about evenly. */
    for (; job.cut < count && grains % threads && grains < 8 * threads; job.cut++)
        grains *= kiln_groups_of(loops[job.cut].extent, loops[job.cut].grain);
    if (grains > 1)
        kiln_split(thread, run_grains, &job, grains, cycles / (double)grains);
    else
        run_whole_loops_from(0, &job, (kiln_range[KILN_MOST_PARALLEL_LOOPS]){{0, 0}});
}

/* Transposes square blocks that are 16 bytes wide, which every target can shuffle in one instruction. Interleaving the
 * first half of the rows with the second, as many times as it takes to halve their number to 1, does that. Blocks at
 * the edges overlap their neighbours. */
#define KILN_DEFINE_TRANSPOSE(name, element)                                                                           \
    static void name(element *to, ptrdiff_t to_row, const element *from, ptrdiff_t from_row, ptrdiff_t rows,           \
                     ptrdiff_t columns) {                                                                              \
        enum { SIDE = 16 / sizeof(element) };                                                                          \
        typedef element line __attribute__((vector_size(16)));                                                         \
        for (ptrdiff_t i = 0; i < rows; i += SIDE)                                                                     \
            for (ptrdiff_t j = 0; j < columns; j += SIDE) {                                                            \
                const ptrdiff_t row = kiln_least(i, rows - SIDE), column = kiln_least(j, columns - SIDE);              \
                line lines[SIDE], next[SIDE];                                                                          \
                KILN_UNROLL                                                                                            \
                for (int k = 0; k < SIDE; k++)                                                                         \
                    lines[k] = VLOAD(line, from + (row + k) * from_row + column);                                      \
                KILN_UNROLL                                                                                            \
                for (int half = SIDE / 2; half > 0; half /= 2) {                                                       \
                    KILN_UNROLL                                                                                        \
                    for (int k = 0; k < SIDE / 2; k++) {                                                               \
                        const line a = lines[k], b = lines[k + SIDE / 2];                                              \
                        next[2 * k] = VSHUFFLE(a, b, lane / 2 + lane % 2 * SIDE);                                      \
                        next[2 * k + 1] = VSHUFFLE(a, b, lane / 2 + lane % 2 * SIDE + SIDE / 2);                       \
                    }                                                                                                  \
                    KILN_UNROLL                                                                                        \
                    for (int k = 0; k < SIDE; k++)                                                                     \
                        lines[k] = next[k];                                                                            \
                }                                                                                                      \
                KILN_UNROLL                                                                                            \
                for (int k = 0; k < SIDE; k++)                                                                         \
                    memcpy(to + (column + k) * to_row + row, &lines[k], sizeof(line));                                 \
            }                                                                                                          \
    }

KILN_DEFINE_TRANSPOSE(transpose_bytes, int8_t)
KILN_DEFINE_TRANSPOSE(transpose_shorts, int16_t)
KILN_DEFINE_TRANSPOSE(transpose_words, int32_t)
KILN_DEFINE_TRANSPOSE(transpose_longs, int64_t)

/* Rows are a few cache lines long and far apart, which no prefetcher follows. */
static void copy_rows(char *to, ptrdiff_t to_row, const char *from, ptrdiff_t from_row, ptrdiff_t rows,
                      ptrdiff_t bytes) {
    enum { ROWS_AHEAD = 12 };
    for (ptrdiff_t i = 0; i < rows; i++) {
        const char *ahead = from + kiln_least(i + ROWS_AHEAD, rows - 1) * from_row;
        ptrdiff_t done = 0;
        for (; done + (ptrdiff_t)sizeof(vfloat) <= bytes; done += sizeof(vfloat)) {
            __builtin_prefetch(ahead + done);
            memcpy(to + i * to_row + done, from + i * from_row + done, sizeof(vfloat));
        }
        if (done < bytes) memcpy(to + i * to_row + done, from + i * from_row + done, bytes - done);
    }
}

KILN_INLINE void copy_each(char *to, kiln_strides to_strides, const char *from, kiln_strides from_strides,
                           ptrdiff_t rows, ptrdiff_t columns, const int width) {
    for (ptrdiff_t i = 0; i < rows; i++)
        _Pragma("GCC unroll 4") for (ptrdiff_t j = 0; j < columns; j++)
            memcpy(to + (i * to_strides.row + j * to_strides.column) * width,
                   from + (i * from_strides.row + j * from_strides.column) * width, width);
}

KILN_API void kiln_copy_matrix(void *to, kiln_strides to_strides, const void *from, kiln_strides from_strides,
                               ptrdiff_t rows, ptrdiff_t columns, int width) {
    if (!KILN_USES(kiln_copy_matrix) && !KILN_USES(kiln_fourier_layer)) return;
    const bool has_blocks = kiln_least(rows, columns) * width >= 16;
    const bool by_columns = has_blocks ? from_strides.column != 1 && from_strides.row == 1 : rows > columns;
    if (by_columns) {
        kiln_copy_matrix(to, (kiln_strides){to_strides.column, to_strides.row}, from,
                         (kiln_strides){from_strides.column, from_strides.row}, columns, rows, width);
    } else if (from_strides.column == 1 && to_strides.column == 1) {
        copy_rows(to, to_strides.row * width, from, from_strides.row * width, rows, columns * width);
    } else if (has_blocks && from_strides.column == 1 && to_strides.row == 1) {
        switch (width) {
        case 1: transpose_bytes(to, to_strides.column, from, from_strides.row, rows, columns); break;
        case 2: transpose_shorts(to, to_strides.column, from, from_strides.row, rows, columns); break;
        case 4: transpose_words(to, to_strides.column, from, from_strides.row, rows, columns); break;
        default: transpose_longs(to, to_strides.column, from, from_strides.row, rows, columns);
        }
    } else {
        switch (width) {
        case 1: copy_each(to, to_strides, from, from_strides, rows, columns, 1); break;
        case 2: copy_each(to, to_strides, from, from_strides, rows, columns, 2); break;
        case 4: copy_each(to, to_strides, from, from_strides, rows, columns, 4); break;
        default: copy_each(to, to_strides, from, from_strides, rows, columns, 8);
        }
    }
}
