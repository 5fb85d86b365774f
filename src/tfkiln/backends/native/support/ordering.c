#include "ordering.h"

#include "double_math.h"

enum { MOST_RANKED = 128, RANKED_BITS = 24, WIDEST_DIGIT = 11, MOST_DIGITS = 3, SAMPLES = 127, MOST_PARTS = 8 };
enum { BATCH = 8, SHORT_ROW = 64 };

/* An unsigned number in the order of element `at` of the whole matrix. */
KILN_INLINE uint64_t key_at(const kiln_order_layer *layer, ptrdiff_t at) {
    int64_t key = 0;
    if (KILN_USES(KILN_ORDER_FLOAT32) && layer->type == KILN_ORDER_FLOAT32) {
        int32_t bits;
        memcpy(&bits, (const float *)layer->x + at, sizeof bits);
        const int32_t size = bits & INT32_MAX, sign = bits >> 31;
        key = size > 0x7f800000 ? 0x7f800001 : (size ^ sign) - sign;
    } else if (KILN_USES(KILN_ORDER_FLOAT64) && layer->type == KILN_ORDER_FLOAT64) {
        int64_t bits;
        memcpy(&bits, (const double *)layer->x + at, sizeof bits);
        const int64_t size = bits & INT64_MAX, sign = bits >> 63;
        key = size > 0x7ff0000000000000 ? 0x7ff0000000000001 : (size ^ sign) - sign;
    } else if (KILN_USES(KILN_ORDER_INT32) && layer->type == KILN_ORDER_INT32) {
        key = ((const int32_t *)layer->x)[at];
    } else if (KILN_USES(KILN_ORDER_INT64)) {
        key = ((const int64_t *)layer->x)[at];
    }
    return (uint64_t)key ^ (layer->is_descending ? ~KILN_SIGN_BIT64 : KILN_SIGN_BIT64);
}

/* Sorting moves items, which have the leading bits of a key in their high half and a position in their low half. */

/* The place of each item is the number of smaller ones, which vectors count without a branch. */
static void sort_by_rank(const uint64_t *from, uint64_t *to, int count) {
    _Alignas(vint) int32_t keys[MOST_RANKED] = {0};
    for (int i = 0; i < count; i++)
        keys[i] = (int32_t)(from[i] >> 32) * MOST_RANKED + i;
    for (int first = 0; first < count; first += 2 * KILN_LANES) {
        const vint own[] = {VLOAD(vint, keys + first), VLOAD(vint, keys + first + KILN_LANES)};
        vint ranks[2] = {{0}, {0}};
        for (int i = 0; i < count; i++)
            ranks[0] -= own[0] > keys[i], ranks[1] -= own[1] > keys[i];
        int32_t places[2 * KILN_LANES];
        memcpy(places, ranks, sizeof places);
        for (int i = first; i < count && i < first + 2 * KILN_LANES; i++)
            to[places[i - first]] = from[i];
    }
}

/* Counts each item in the entry of `places` for its digit. With `to`, that entry is also where the item goes. A load
 * may have to wait until the address of each store before it is known, so the loads of a batch come first. */
KILN_INLINE void deal_batch(const uint64_t *items, const int size, int shift, uint32_t mask, uint32_t *places,
                            uint64_t *to) {
    uint32_t digits[BATCH], taken[BATCH];
    KILN_UNROLL
    for (int i = 0; i < size; i++)
        digits[i] = items[i] >> shift & mask;
    KILN_UNROLL
    for (int i = 0; i < size; i++)
        taken[i] = places[digits[i]]++;
    KILN_UNROLL
    for (int i = 0; i < size; i++)
        if (to) to[taken[i]] = items[i];
}

KILN_INLINE void deal(const uint64_t *items, ptrdiff_t count, int shift, uint32_t mask, uint32_t *places,
                      uint64_t *to) {
    ptrdiff_t i = 0;
    for (; i + BATCH <= count; i += BATCH)
        deal_batch(items + i, BATCH, shift, mask, places, to);
    for (; i < count; i++)
        deal_batch(items + i, 1, shift, mask, places, to);
}

/* From the lowest digit up, back and forth between `a` and `b`. Gives the one that the items end in. */
static __attribute__((nonnull, noinline)) uint64_t *sort_by_digits(uint64_t *a, uint64_t *b, ptrdiff_t count,
                                                                   int digits, int digit_bits) {
    uint32_t places[1 << WIDEST_DIGIT];
    const uint32_t mask = (1u << digit_bits) - 1;
    for (int shift = 32; digits-- > 0; shift += digit_bits) {
        memset(places, 0, sizeof *places << digit_bits);
        deal(a, count, shift, mask, places, NULL);
        for (uint32_t digit = 0, sum = 0; digit <= mask; digit++) {
            const uint32_t here = places[digit];
            places[digit] = sum;
            sum += here;
        }
        deal(a, count, shift, mask, places, b);
        uint64_t *const sorted = b;
        b = a, a = sorted;
    }
    return a;
}

/* Sorts `items`, whose positions ascend, by their keys in the row that starts at `row`. It looks only at as many
 * leading bits as tell most keys apart, and then sorts each run of ties by the bits that follow. */
static void sort_items(const kiln_order_layer *given, ptrdiff_t row, uint64_t *items, uint64_t *spare,
                       ptrdiff_t count) {
    const kiln_order_layer layer = *given;
    uint64_t lowest = UINT64_MAX, highest = 0;
    for (ptrdiff_t i = 0; i < count; i++) {
        const uint64_t key = spare[i] = key_at(&layer, row + (uint32_t)items[i]);
        lowest = key < lowest ? key : lowest, highest = key > highest ? key : highest;
    }
    if (lowest >= highest) return;
    const int differing = 64 - __builtin_clzll(highest - lowest), digit_bits = count < 8192 ? 8 : WIDEST_DIGIT;
    const int digits = (int)kiln_least(kiln_groups_of(differing, digit_bits), MOST_DIGITS);
    const int bits = count <= MOST_RANKED ? RANKED_BITS : (int)kiln_least(digits * digit_bits, 32);
    const int dropped = (int)kiln_most(differing - bits, 0);
    for (ptrdiff_t i = 0; i < count; i++)
        spare[i] = (spare[i] - lowest) >> dropped << 32 | (uint32_t)items[i];
    if (count <= MOST_RANKED)
        sort_by_rank(spare, items, (int)count);
    else if (sort_by_digits(spare, items, count, digits, digit_bits) != items)
        memcpy(items, spare, count * sizeof *items);
    for (ptrdiff_t first = 0, end; dropped && first < count; first = end) {
        for (end = first + 1; end < count && (items[end] ^ items[first]) >> 32 == 0;)
            end++;
        if (end - first > 2) {
            sort_items(given, row, items + first, spare, end - first);
        } else if (end - first == 2) {
            const uint64_t a = items[first], b = items[first + 1];
            const bool swaps = key_at(&layer, row + (uint32_t)b) < key_at(&layer, row + (uint32_t)a);
            items[first + swaps] = a, items[first + !swaps] = b;
        }
    }
}

/* Ranks a short row of 32-bit elements by their whole keys, which leaves no ties to sort. */
static void order_short_row(const kiln_order_layer *given, ptrdiff_t row) {
    const kiln_order_layer layer = *given;
    const int count = (int)layer.columns;
    int32_t keys[SHORT_ROW], order[SHORT_ROW];
    for (int i = 0; i < count; i++)
        keys[i] = (int32_t)key_at(&layer, row * count + i);
    for (int first = 0; first < count; first += KILN_LANES) {
        const vint own = VGET(vint, keys + first, count - first), places = vlane_numbers() + first;
        const int end = (int)kiln_least(first + KILN_LANES, count);
        vint ranks = VSPLAT(vint, first);
        /* An equal key comes first if it stands earlier. */
        for (int i = 0; i < first; i++)
            ranks += own < keys[i];
        for (int i = first; i < end; i++)
            ranks -= (own > keys[i]) | ((own == keys[i]) & (places > i));
        for (int i = end; i < count; i++)
            ranks -= own > keys[i];
        KILN_UNROLL
        KILN_EACH_LANE if (first + lane < count) order[ranks[lane]] = first + lane;
    }
    memcpy(layer.positions + row * layer.count, order, layer.count * sizeof *order);
}

static void write_positions(const kiln_order_layer *layer, ptrdiff_t row, const uint64_t *items, kiln_range places) {
    int32_t *positions = layer->positions + row * layer->count;
    for (ptrdiff_t i = places.begin, end = kiln_least(places.end, layer->count); i < end; i++)
        positions[i] = (int32_t)items[i];
}

/* One row, shared among `parts` tasks. For a sort, each takes the keys from its entry of `bounds` up to the next. */
typedef struct {
    const kiln_order_layer *layer;
    ptrdiff_t row, parts;
    uint64_t bounds[MOST_PARTS];
} row_job;

static void sort_part(const kiln_thread *thread, const void *described, ptrdiff_t part) {
    (void)thread;
    const row_job *job = described;
    const kiln_order_layer layer = *job->layer;
    const ptrdiff_t row = job->row * layer.columns;
    const bool is_last = part + 1 == job->parts;
    const uint64_t low = job->bounds[part], high = is_last ? UINT64_MAX : job->bounds[part + 1] - 1;
    if (!is_last && job->bounds[part + 1] == low) return;
    kiln_range places = {0, 0};
    for (ptrdiff_t i = 0; i < layer.columns; i++) {
        const uint64_t key = key_at(&layer, row + i);
        places.begin += key < low, places.end += key <= high;
    }
    if (places.begin >= layer.count) return;
    for (ptrdiff_t i = 0, place = places.begin; place < places.end; i++) {
        layer.scratch[place] = i;
        place += key_at(&layer, row + i) - low <= high - low;
    }
    uint64_t *const items = layer.scratch + places.begin;
    sort_items(&layer, row, items, items + layer.room, places.end - places.begin);
    write_positions(&layer, job->row, layer.scratch, places);
}

static void sort_in_parts(const kiln_thread *thread, row_job *job) {
    const kiln_order_layer *layer = job->layer;
    uint64_t samples[2][SAMPLES];
    for (int i = 0; i < SAMPLES; i++)
        samples[0][i] = layer->columns * i / SAMPLES;
    sort_items(layer, job->row * layer->columns, samples[0], samples[1], SAMPLES);
    for (int part = 1; part < job->parts; part++)
        job->bounds[part] =
            key_at(layer, job->row * layer->columns + (uint32_t)samples[0][SAMPLES * part / job->parts]);
    kiln_run(thread, sort_part, job, job->parts);
}

/* Selection keeps the best so far in a heap, whose root is the one that sorts last. */
typedef struct {
    uint64_t key, position;
} entry;

KILN_INLINE bool sorts_before(entry a, entry b) {
    return (a.key < b.key) | ((a.key == b.key) & (a.position < b.position));
}

/* Puts `added` in the hole at `at`, or below it. */
static void sift_down(entry *heap, ptrdiff_t size, ptrdiff_t at, entry added) {
    for (ptrdiff_t child; (child = 2 * at + 1) < size; at = child) {
        if (child + 1 < size) child += sorts_before(heap[child], heap[child + 1]);
        if (!sorts_before(added, heap[child])) break;
        heap[at] = heap[child];
    }
    heap[at] = added;
}

/* Whole registers of the elements from `at` to `end` are passed over while none can be larger than element `bar`. */
#define SKIP_SMALLER(vector, element)                                                                                  \
    for (const element *x = layer->x; at + VLANES_OF(vector) <= end; at += VLANES_OF(vector))                          \
        if (vany((vint) ~(VLOAD(vector, x + at) <= x[bar]))) break

KILN_INLINE ptrdiff_t skip_smaller(const kiln_order_layer *layer, ptrdiff_t at, ptrdiff_t end, ptrdiff_t bar) {
    if (KILN_USES(KILN_ORDER_FLOAT32) && layer->type == KILN_ORDER_FLOAT32) SKIP_SMALLER(vfloat, float);
    if (KILN_USES(KILN_ORDER_FLOAT64) && layer->type == KILN_ORDER_FLOAT64) SKIP_SMALLER(vdouble, double);
    if (KILN_USES(KILN_ORDER_INT32) && layer->type == KILN_ORDER_INT32) SKIP_SMALLER(vint, int32_t);
    if (KILN_USES(KILN_ORDER_INT64) && layer->type == KILN_ORDER_INT64) SKIP_SMALLER(vlong, int64_t);
    return at;
}

/* Fills `heap` with the best of a range of the whole matrix, which has at least that many elements. */
static void select_best(const kiln_order_layer *given, kiln_range range, entry *heap) {
    const kiln_order_layer layer = *given;
    for (ptrdiff_t at = layer.count - 1; at >= 0; at--)
        sift_down(heap, layer.count, at, (entry){key_at(&layer, range.begin + at), range.begin + at});
    for (ptrdiff_t at = range.begin + layer.count; at < range.end;) {
        at = skip_smaller(&layer, at, range.end, heap[0].position);
        const int near = (int)kiln_least(range.end - at, KILN_LANES);
        unsigned better = 0; /* A bit for each, since a branch for each would seldom be predicted. */
        for (int i = 0; i < near; i++)
            better |= (unsigned)(key_at(&layer, at + i) < heap[0].key) << i;
        for (; better; better &= better - 1) {
            const entry found = {key_at(&layer, at + __builtin_ctz(better)), at + __builtin_ctz(better)};
            if (found.key < heap[0].key) sift_down(heap, layer.count, 0, found);
        }
        at += near;
    }
}

static void write_heap(const kiln_order_layer *layer, ptrdiff_t row, entry *heap) {
    for (ptrdiff_t size = layer->count - 1; size >= 0; size--) {
        layer->positions[row * layer->count + size] = (int32_t)(heap[0].position - row * layer->columns);
        sift_down(heap, size, 0, heap[size]);
    }
}

static void select_from_part(const kiln_thread *thread, const void *described, ptrdiff_t part) {
    (void)thread;
    const row_job *job = described;
    const kiln_order_layer *layer = job->layer;
    const kiln_range share = kiln_share(layer->columns, job->parts, part);
    const ptrdiff_t row = job->row * layer->columns;
    select_best(layer, (kiln_range){row + share.begin, row + share.end}, (entry *)layer->scratch + part * layer->count);
}

static void select_in_parts(const kiln_thread *thread, row_job *job) {
    const kiln_order_layer *layer = job->layer;
    entry *const heap = (entry *)layer->scratch;
    job->parts = kiln_least(job->parts, layer->room / layer->count);
    kiln_run(thread, select_from_part, job, job->parts);
    for (ptrdiff_t i = layer->count; i < job->parts * layer->count; i++)
        if (sorts_before(heap[i], heap[0])) sift_down(heap, layer->count, 0, heap[i]);
    write_heap(layer, job->row, heap);
}

/* The scratch of the first group serves for all of them, and so stays in the cache. */
static void order_groups(const kiln_thread *thread, const void *job, ptrdiff_t begin, ptrdiff_t end) {
    (void)thread;
    const kiln_order_layer *layer = job;
    uint64_t *const scratch = layer->scratch + begin * 2 * layer->room;
    const ptrdiff_t columns = layer->columns, last = kiln_share(layer->rows, layer->groups, end - 1).end;
    for (ptrdiff_t row = kiln_share(layer->rows, layer->groups, begin).begin; row < last; row++) {
        if (columns <= SHORT_ROW && (layer->type == KILN_ORDER_FLOAT32 || layer->type == KILN_ORDER_INT32)) {
            order_short_row(layer, row);
        } else if (layer->room < columns) {
            select_best(layer, (kiln_range){row * columns, (row + 1) * columns}, (entry *)scratch);
            write_heap(layer, row, (entry *)scratch);
        } else {
            for (ptrdiff_t i = 0; i < columns; i++)
                scratch[i] = i;
            sort_items(layer, row * columns, scratch, scratch + columns, columns);
            write_positions(layer, row, scratch, (kiln_range){0, columns});
        }
    }
}

KILN_API void kiln_order(const kiln_thread *thread, const kiln_order_layer *layer) {
    if (!KILN_USES(kiln_order) || layer->rows == 0 || layer->count == 0) return;
    const bool selects = layer->room < layer->columns;
    const double row_cycles = selects ? 0.2 * layer->columns + 300.0 * layer->count : 20.0 * layer->columns;
    /* Each part of a row repeats some of the work, so rows are cut only if they are long and too few to go round. */
    const int threads = layer->columns < 16384 ? 1 : kiln_threads_for(thread, row_cycles);
    if (layer->rows >= threads) {
        kiln_split(thread, order_groups, layer, layer->groups, row_cycles * layer->rows / layer->groups);
        return;
    }
    for (ptrdiff_t row = 0; row < layer->rows; row++)
        (selects ? select_in_parts : sort_in_parts)(thread,
                                                    &(row_job){layer, row, kiln_least(threads, MOST_PARTS), {0}});
}

KILN_API int64_t kiln_nonzero(const bool *mask, int64_t size, int32_t *positions) {
    int64_t count = 0;
    for (int64_t first = 0; first < size; first += 8) {
        uint64_t eight = 1;
        if (first + 8 <= size) memcpy(&eight, mask + first, sizeof eight);
        for (int64_t position = first; eight && position < kiln_least(first + 8, size); position++) {
            positions[count] = (int32_t)position;
            count += mask[position];
        }
    }
    return count;
}
