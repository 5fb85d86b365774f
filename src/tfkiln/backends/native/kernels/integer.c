/* Four bytes that are neighbours in depth take the place of one float, so the tiles are walked as those of floats are.
 */
#include "integer.h"

#include "patches.h"
#include "tiles.h"

/* x86 multiplies unsigned bytes by signed ones, and Arm signed by signed. */
#if KILN_NEON
enum { INPUT_OFFSET = 0 };
#else
enum { INPUT_OFFSET = 128 };
#endif

/* Adds to each lane the four products of its bytes. */
KILN_INLINE vint add_byte_products(vint sum, vint inputs, vint weights) {
#if KILN_AVX512 && defined(__AVX512VNNI__)
    __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(inputs), "v"(weights));
    return sum;
#elif KILN_AVX512 || (KILN_AVX && defined(__AVX2__))
    /* Written out for the reason that vaccumulate is, and because there is no register left for the ones. */
    static const union {
        int16_t halves[2 * KILN_LANES];
        vint whole;
    } ones = {{[0 ... 2 * KILN_LANES - 1] = 1}};
    vint products;
    __asm__ volatile("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
                     : "+v"(sum), "=&v"(products)
                     : "v"(inputs), "v"(weights), "m"(ones.whole));
    return sum;
#elif KILN_NEON && defined(__ARM_FEATURE_DOTPROD)
    return vdotq_s32(sum, (int8x16_t)inputs, (int8x16_t)weights);
#elif KILN_NEON
    const int8x16_t a = (int8x16_t)inputs, b = (int8x16_t)weights;
    return vpadalq_s16(sum, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
#else
    typedef int16_t vshort __attribute__((vector_size(sizeof(vint))));
    typedef uint16_t vushort __attribute__((vector_size(sizeof(vint))));
    const vshort even = ((vshort)inputs & 0xff) * ((vshort)((vushort)weights << 8) >> 8);
    const vint pairs = (vint)(even + (vshort)((vushort)inputs >> 8) * ((vshort)weights >> 8));
    return sum + (pairs >> 16) + ((vint)((vbits)pairs << 16) >> 16);
#endif
}

/* Adds to each lane the two products of its halves. */
KILN_INLINE vint add_pair_products(vint sum, vint inputs, vint weights) {
#if KILN_AVX512 && defined(__AVX512VNNI__)
    __asm__ volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(inputs), "v"(weights));
    return sum;
#elif KILN_AVX512 || (KILN_AVX && defined(__AVX2__))
    vint products;
    __asm__ volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
                     : "+v"(sum), "=&v"(products)
                     : "v"(inputs), "v"(weights));
    return sum;
#else
    const vint low = ((vint)((vbits)inputs << 16) >> 16) * ((vint)((vbits)weights << 16) >> 16);
    return sum + low + (inputs >> 16) * (weights >> 16);
#endif
}

KILN_INLINE void take_integer_steps(const bool pairs, const int steps, const int height, const int width,
                                    vint sums[][KILN_TILE_VECTORS], const float *a[], const float *b,
                                    ptrdiff_t b_panel) {
    KILN_UNROLL
    for (int k = 0; k < steps; k++) {
        KILN_UNROLL
        for (int i = 0; i < height; i++) {
            int32_t quad;
            memcpy(&quad, a[i] + k, sizeof quad);
            KILN_UNROLL
            for (int j = 0; j < width; j++) {
                const vint inputs = quad + (vint){0};
                const vint weights = (vint)vload(b + k * KILN_PANEL + kiln_vector_in_panels(j, b_panel));
                sums[i][j] = pairs ? add_pair_products(sums[i][j], inputs, weights)
                                   : add_byte_products(sums[i][j], inputs, weights);
            }
        }
    }
    kiln_advance_rows(height, a, steps);
}

/* What stands in for a product's bias: the sums' start, which takes the zero point out, and their way to floats. */
typedef struct {
    vint start[KILN_TILE_VECTORS];
    vfloat scale[KILN_TILE_VECTORS], bias[KILN_TILE_VECTORS];
} column_terms;

KILN_INLINE void multiply_integer_tiles(const bool pairs, const int height, const int width,
                                        const kiln_panel_product *p, ptrdiff_t first, ptrdiff_t end,
                                        ptrdiff_t prefetch_step) {
    enum { HALF_PASS = KILN_UNROLLED_STEPS / 2 };
    const column_terms *terms = (const column_terms *)p->bias;
    const float *b_end = p->b + p->depth * KILN_PANEL, *unrolled_end = b_end - p->depth % HALF_PASS * KILN_PANEL;
    const ptrdiff_t part = kiln_prefetched_part(p), b_panel = p->b_panel;
    uintptr_t upcoming = kiln_first_prefetch(p, first, prefetch_step);
    for (ptrdiff_t row = first; row < end; row += height) {
        const float *a[KILN_TILE_ROWS], *b = p->b;
        kiln_prefetch_ends(height, width, p, row);
        kiln_enter_rows(height, p, row, a);
        vint sums[KILN_TILE_ROWS][KILN_TILE_VECTORS];
        KILN_UNROLL
        for (int i = 0; i < height * width; i++)
            sums[i / width][i % width] = terms->start[i % width];
        for (; b < unrolled_end; b += HALF_PASS * KILN_PANEL) {
            upcoming = kiln_prefetch_pass(upcoming, part, (prefetch_step + 1) / 2);
            take_integer_steps(pairs, HALF_PASS, height, width, sums, a, b, b_panel);
        }
        for (; b < b_end; b += KILN_PANEL)
            take_integer_steps(pairs, 1, height, width, sums, a, b, b_panel);
        kiln_tile results;
        KILN_UNROLL
        for (int i = 0; i < height * width; i++) {
            const vfloat sum = __builtin_convertvector(sums[i / width][i % width], vfloat);
            results[i / width][i % width] = vfma(sum, terms->scale[i % width], terms->bias[i % width]);
        }
        kiln_leave_rows(height, width, p, row, results);
    }
}

#define DEFINE_TILES(height)                                                                                           \
    KILN_DEFINE_TILE_LOOPS(byte, height, multiply_integer_tiles, false, height)                                        \
    KILN_DEFINE_TILE_LOOPS(pair, height, multiply_integer_tiles, true, height)
KILN_EACH_TILE_HEIGHT(DEFINE_TILES)
#undef DEFINE_TILES

#define LIST_BYTE_TILES(height) {half_byte_tiles_##height, whole_byte_tiles_##height},
#define LIST_PAIR_TILES(height) {half_pair_tiles_##height, whole_pair_tiles_##height},
static kiln_tile_loops byte_tile_loops = {KILN_EACH_TILE_HEIGHT(LIST_BYTE_TILES)};
static kiln_tile_loops pair_tile_loops = {KILN_EACH_TILE_HEIGHT(LIST_PAIR_TILES)};
#undef LIST_BYTE_TILES
#undef LIST_PAIR_TILES

/* The rows of `a` are consecutive, and hold levels that are `offset` above their values. */
static void multiply_integer_panels(kiln_tile_loops loops, const kiln_block_product *p, int offset) {
    const ptrdiff_t columns = kiln_block_columns(p);
    for (ptrdiff_t column = 0; column < columns; column += KILN_TILE_COLUMNS) {
        kiln_panel_product product =
            kiln_product_in_columns(p, column, kiln_least(KILN_TILE_COLUMNS, columns - column));
        column_terms terms;
        for (int j = 0; j < kiln_groups_of(product.columns, KILN_PANEL) * KILN_PANEL_VECTORS; j++) {
            const float *head = product.b + kiln_vector_in_panels(j, product.b_panel);
            terms.start[j] = (vint)vload(head + KILN_PANEL) * -offset;
            terms.scale[j] = vload(head);
            terms.bias[j] = product.bias ? vload(product.bias + j * KILN_LANES) : vsplat(0);
        }
        product.depth = p->a.row;
        product.b += 2 * KILN_PANEL;
        product.bias = (const float *)&terms;
        kiln_multiply_panel_with(loops, &product);
        kiln_map_columns(p, column, product.columns);
    }
}

KILN_API void kiln_multiply_pairs(const kiln_block_product *p) { multiply_integer_panels(pair_tile_loops, p, 0); }

/* The low byte of each lane. */
KILN_INLINE void store_bytes(void *to, vint x) {
#if KILN_AVX512
    typedef int8_t bytes __attribute__((vector_size(KILN_LANES)));
    bytes narrow;
    __asm__("vpmovdb %1, %0" : "=x"(narrow) : "v"(x));
    memcpy(to, &narrow, sizeof narrow);
#elif KILN_AVX && defined(__AVX2__)
    typedef char bytes __attribute__((vector_size(32)));
    const vint quads = (vint)__builtin_ia32_pshufb256((bytes)x, (bytes)(0x0c080400 + (vint){0}));
    memcpy(to, (int32_t[]){quads[0], quads[4]}, KILN_LANES);
#else
    typedef int8_t bytes __attribute__((vector_size(KILN_LANES)));
    typedef int16_t shorts __attribute__((vector_size(2 * KILN_LANES)));
    const bytes narrow = __builtin_convertvector(__builtin_convertvector(x, shorts), bytes);
    memcpy(to, &narrow, sizeof narrow);
#endif
}

/* Writes q ^ flip, and up to a vector's lanes past the end. */
static void round_floats(kiln_rounding rounding, const float *x, ptrdiff_t count, int flip, char *to) {
    const float low = -128.0f - rounding.zero_point, high = low + 255;
    for (; count > 0; count -= KILN_LANES, x += KILN_LANES, to += KILN_LANES) {
        /* Floats of this size have no fraction, and their low bits count in ones. */
        const vfloat rounded = vclamp(vload_first(x, count, 0) * rounding.inverse_scale, low, high) + 0x1.8p23f;
        store_bytes(to, (vint)((vbits)rounded + (uint32_t)rounding.zero_point) ^ flip);
    }
}

static void do_round_lines(const kiln_thread *thread, const void *job, ptrdiff_t begin, ptrdiff_t end) {
    (void)thread;
    const kiln_round_layer *layer = job;
    const ptrdiff_t first = begin * KILN_PANEL, count = (end - begin) * KILN_PANEL;
    round_floats(layer->rounding, layer->x + first, count, layer->rounding.zero_point, (char *)layer->y + first);
}

KILN_API void kiln_round(const kiln_thread *thread, const kiln_round_layer *layer) {
    kiln_split(thread, do_round_lines, layer, layer->count / KILN_PANEL, 6);
}

static void gather_rounded_rows(const kiln_integer_layer *layer, kiln_range rows, float *quads) {
    kiln_copy_patches(&layer->dense, 0, rows, quads);
    const uint32_t flip = (uint8_t)(layer->rounding.zero_point ^ INPUT_OFFSET) * 0x01010101u;
    for (ptrdiff_t i = 0; flip && i < (rows.end - rows.begin) * (layer->dense.weights.depth / 4); i += KILN_LANES)
        vstore(quads + i, (vfloat)((vbits)vload(quads + i) ^ flip));
}

static void round_rows(const kiln_integer_layer *layer, kiln_range rows, float *quads, ptrdiff_t quads_per_row) {
    enum { ROWS_AT_ONCE = 7 };
    float *room = quads + layer->dense.block_rows * quads_per_row;
    for (ptrdiff_t first = rows.begin; first < rows.end; first += ROWS_AT_ONCE) {
        const kiln_range some = {first, kiln_least(first + ROWS_AT_ONCE, rows.end)};
        kiln_matrix rows_of_x = {room + KILN_PANEL, layer->dense.weights.depth};
        if (layer->dense.window)
            kiln_copy_patches(&layer->dense, 0, some, rows_of_x.values);
        else
            rows_of_x = (kiln_matrix){kiln_element(layer->dense.x, first, 0), layer->dense.x.row};
        const float *x = rows_of_x.values;
        for (ptrdiff_t row = some.begin; row < some.end; row++, x += rows_of_x.row, quads += quads_per_row)
            round_floats(layer->rounding, x, layer->dense.weights.depth, INPUT_OFFSET, (char *)quads);
    }
}

static void multiply_integer_block(const kiln_layer *dense, ptrdiff_t group, kiln_range rows, kiln_block_product *p,
                                   float *scratch) {
    (void)group;
    const kiln_integer_layer *layer = (const kiln_integer_layer *)dense;
    p->a = kiln_plain_rows(scratch, kiln_groups_of(p->weights->depth, 4));
    if (layer->is_rounded)
        gather_rounded_rows(layer, rows, scratch);
    else
        round_rows(layer, rows, scratch, p->a.row);
    multiply_integer_panels(byte_tile_loops, p, layer->rounding.zero_point + INPUT_OFFSET);
}

KILN_API void kiln_integer_dense(const kiln_thread *thread, const kiln_integer_layer *layer) {
    kiln_dense_with(thread, &layer->dense, multiply_integer_block, true);
}
