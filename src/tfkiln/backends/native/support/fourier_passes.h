/* The transforms of fourier.h for one type, REAL. fourier.c includes this once for each.
 *
 * Each lane of a vector has a row of its own, so no butterfly needs a shuffle, whatever its radix. The passes are
 * Stockham's, which go back and forth between two buffers and leave the result in order.
 */
#define COMPLEX NAMED(vcomplex)

typedef struct {
    VREAL re, im;
} COMPLEX;

KILN_INLINE COMPLEX NAMED(plus)(COMPLEX a, COMPLEX b) { return (COMPLEX){a.re + b.re, a.im + b.im}; }
KILN_INLINE COMPLEX NAMED(minus)(COMPLEX a, COMPLEX b) { return (COMPLEX){a.re - b.re, a.im - b.im}; }
KILN_INLINE COMPLEX NAMED(times_minus_i)(COMPLEX a) { return (COMPLEX){a.im, -a.re}; }
KILN_INLINE COMPLEX NAMED(conjugate)(COMPLEX a, REAL scale) { return (COMPLEX){a.re * scale, a.im * -scale}; }

KILN_INLINE COMPLEX NAMED(rotated)(COMPLEX a, const REAL *root) {
    return (COMPLEX){a.re * root[0] - a.im * root[1], a.re * root[1] + a.im * root[0]};
}

/* The transform of `radix` elements, which are `apart` apart. Its own roots are `root_step` reals apart. */
KILN_INLINE void NAMED(butterfly)(const int radix, const COMPLEX *x, ptrdiff_t apart, COMPLEX *y, const REAL *roots,
                                  ptrdiff_t root_step) {
    if (radix == 2) {
        y[0] = NAMED(plus)(x[0], x[apart]), y[1] = NAMED(minus)(x[0], x[apart]);
        return;
    }
    if (radix == 4) {
        const COMPLEX a = NAMED(plus)(x[0], x[2 * apart]), b = NAMED(plus)(x[apart], x[3 * apart]);
        const COMPLEX c = NAMED(minus)(x[0], x[2 * apart]);
        const COMPLEX d = NAMED(times_minus_i)(NAMED(minus)(x[apart], x[3 * apart]));
        y[0] = NAMED(plus)(a, b), y[1] = NAMED(plus)(c, d), y[2] = NAMED(minus)(a, b), y[3] = NAMED(minus)(c, d);
        return;
    }
    /* With an odd radix, results k and radix - k share their products. */
    y[0] = x[0];
    _Pragma("GCC unroll 2") for (int k = 1; k <= radix / 2; k++) {
        COMPLEX even = x[0], odd = {{0}, {0}};
        _Pragma("GCC unroll 2") for (int j = 1, power = k; j <= radix / 2; j++) {
            const COMPLEX sum = NAMED(plus)(x[j * apart], x[(radix - j) * apart]);
            const COMPLEX difference = NAMED(minus)(x[j * apart], x[(radix - j) * apart]);
            const REAL *root = roots + power * root_step;
            even = (COMPLEX){even.re + sum.re * root[0], even.im + sum.im * root[0]};
            odd = (COMPLEX){odd.re - difference.im * root[1], odd.im + difference.re * root[1]};
            if (j == k) y[0] = NAMED(plus)(y[0], sum);
            power += power + k < radix ? k : k - radix;
        }
        y[k] = NAMED(plus)(even, odd), y[radix - k] = NAMED(minus)(even, odd);
    }
}

/* Splits each of `count` interleaved transforms into `radix` of length `rest`. */
KILN_INLINE void NAMED(pass)(const int radix, ptrdiff_t count, ptrdiff_t rest, const COMPLEX *x, COMPLEX *y,
                             const REAL *roots, ptrdiff_t root_step) {
    for (ptrdiff_t p = 0; p < rest; p++)
        for (ptrdiff_t q = 0; q < count; q++) {
            COMPLEX results[KILN_LARGEST_RADIX], *to = y + q + count * radix * p;
            NAMED(butterfly)(radix, x + q + count * p, count * rest, results, roots, count * rest * root_step);
            to[0] = results[0];
            _Pragma("GCC unroll 4") for (int j = 1; j < radix; j++) to[count * j] =
                p ? NAMED(rotated)(results[j], roots + p * j * count * root_step) : results[j];
        }
}

/* Gives the buffer that the result ends in. */
static COMPLEX *NAMED(transform)(COMPLEX *x, COMPLEX *y, ptrdiff_t length, const REAL *roots, ptrdiff_t root_step) {
    for (ptrdiff_t count = 1; length > 1;) {
        int radix = length % 4 ? 2 : 4;
        while (length % radix)
            radix++;
        length /= radix;
        switch (radix) {
        case 2: NAMED(pass)(2, count, length, x, y, roots, root_step); break;
        case 3: NAMED(pass)(3, count, length, x, y, roots, root_step); break;
        case 4: NAMED(pass)(4, count, length, x, y, roots, root_step); break;
        case 5: NAMED(pass)(5, count, length, x, y, roots, root_step); break;
        default: NAMED(pass)(radix, count, length, x, y, roots, root_step);
        }
        count *= radix;
        COMPLEX *const written = y;
        y = x, x = written;
    }
    return x;
}

/* Turns the transform of z[j] = x[2j] + i x[2j + 1] into that of the reals x. It also turns the conjugate of the second
 * into the conjugate of the first. `from` has an entry at `half`. */
static void NAMED(separate_halves)(const COMPLEX *from, COMPLEX *to, ptrdiff_t half, const REAL *roots) {
    for (ptrdiff_t k = 0; k <= half; k++) {
        const COMPLEX own = {from[k].re / 2, from[k].im / 2}, mirrored = NAMED(conjugate)(from[half - k], 0.5f);
        const COMPLEX odd = NAMED(rotated)(NAMED(times_minus_i)(NAMED(minus)(own, mirrored)), roots + 2 * k);
        to[k] = NAMED(plus)(NAMED(plus)(own, mirrored), odd);
    }
}

static void NAMED(transform_rows)(const kiln_thread *thread, const void *job, ptrdiff_t begin, ptrdiff_t end) {
    const kiln_fourier_layer *layer = job;
    const kiln_fourier_kind kind = layer->kind;
    const bool has_reals = kind == KILN_FROM_REALS || kind == KILN_TO_REALS;
    const bool is_inverse = kind == KILN_INVERSE || kind == KILN_TO_REALS;
    const ptrdiff_t lanes = VLANES_OF(VREAL), length = has_reals ? layer->length / 2 : layer->length;
    const ptrdiff_t taken = length + (kind == KILN_TO_REALS), given = length + (kind == KILN_FROM_REALS);
    COMPLEX *const first = (COMPLEX *)thread->scratch, *const second = (COMPLEX *)((char *)first + layer->half_scratch);
    for (ptrdiff_t row = begin * lanes; row < end * lanes; row += lanes) {
        const ptrdiff_t rows = kiln_least(layer->rows - row, lanes);
        COMPLEX *x = kind == KILN_TO_REALS ? second : first;
        if (rows < lanes) memset(x, 0, taken * sizeof *x);
        kiln_copy_matrix(x, (kiln_strides){1, lanes}, (const REAL *)layer->x + row * 2 * taken,
                         (kiln_strides){2 * taken, 1}, rows, 2 * taken, sizeof(REAL));
        /* The inverse is the conjugate of the transform of the conjugate. */
        for (ptrdiff_t k = 0; is_inverse && k < taken; k++)
            x[k].im = -x[k].im;
        if (kind == KILN_TO_REALS) {
            x[0].im = x[length].im = (VREAL){0};
            NAMED(separate_halves)(x, first, length, layer->roots);
        }
        COMPLEX *y = NAMED(transform)(first, second, length, layer->roots, has_reals ? 4 : 2);
        if (kind == KILN_FROM_REALS) {
            x = y, y = x == first ? second : first;
            x[length] = x[0];
            NAMED(separate_halves)(x, y, length, layer->roots);
            y[0].im = y[length].im = (VREAL){0};
        }
        for (ptrdiff_t k = 0; is_inverse && k < given; k++)
            y[k] = NAMED(conjugate)(y[k], (REAL)1 / (REAL)length);
        kiln_copy_matrix((REAL *)layer->y + row * 2 * given, (kiln_strides){2 * given, 1}, y, (kiln_strides){1, lanes},
                         rows, 2 * given, sizeof(REAL));
    }
}

KILN_API void NAMED(kiln_fourier)(const kiln_thread *thread, const kiln_fourier_layer *layer) {
    const ptrdiff_t groups = kiln_groups_of(layer->rows, VLANES_OF(VREAL));
    if (IS_USED) kiln_split(thread, NAMED(transform_rows), layer, groups, 20.0 * layer->length);
}

#undef COMPLEX
#undef REAL
#undef VREAL
#undef NAMED
#undef IS_USED
