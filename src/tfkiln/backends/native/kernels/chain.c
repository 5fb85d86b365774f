/* Lines are numbered through all the images. A stage's buffer holds a run of them, and its kernel is given the address
 * that row 0 would have, so kernels do not know that they are in a chain.
 */
#include "chain.h"

#include "dense.h"

typedef struct {
    const kiln_chain_plan *chain;
    ptrdiff_t bands;
    ptrdiff_t step; /* Lines of the result. A step stays inside one image, unless it is a whole number of them. */
    ptrdiff_t offsets[KILN_MOST_STAGES]; /* Of each buffer. */
} chain_job;

static const kiln_stage *last_stage(const kiln_chain_plan *chain) { return &chain->stages[chain->stage_count - 1]; }

/* The floats that steps of so many lines take. */
static ptrdiff_t lay_out_buffers(const kiln_chain_plan *chain, ptrdiff_t step, ptrdiff_t offsets[]) {
    const ptrdiff_t height = last_stage(chain)->height;
    ptrdiff_t sizes[KILN_MOST_STAGES], total = 0;
    for (int i = 0; i < chain->stage_count; i++)
        sizes[i] = 0;
    for (const kiln_stage *stage = chain->stages; stage < last_stage(chain); stage++) {
        const ptrdiff_t lines = step > height ? step / height * stage->height
                                              : kiln_least(stage->height, step * stage->scale + stage->reach);
        sizes[stage->buffer] = kiln_most(sizes[stage->buffer], lines * stage->line * stage->row);
    }
    for (int i = 0; i < chain->stage_count; i++) {
        offsets[i] = total;
        total += kiln_round_up(sizes[i], KILN_PANEL);
    }
    return total;
}

/* The longest step that fits, shortened so that a band's steps are alike. */
static void choose_step(chain_job *job) {
    const kiln_chain_plan *chain = job->chain;
    const ptrdiff_t height = last_stage(chain)->height, band = kiln_groups_of(chain->images * height, job->bands);
    const bool takes_images = band > height && lay_out_buffers(chain, 2 * height, job->offsets) <= chain->buffer_floats;
    const ptrdiff_t unit = takes_images ? height : 1,
                    whole = takes_images ? kiln_groups_of(band, unit) : kiln_least(band, height);
    job->step = whole * unit;
    if (lay_out_buffers(chain, job->step, job->offsets) <= chain->buffer_floats) return;
    ptrdiff_t fitting = 1, too_long = whole;
    while (fitting + 1 < too_long) {
        const ptrdiff_t middle = fitting + (too_long - fitting) / 2;
        if (lay_out_buffers(chain, middle * unit, job->offsets) <= chain->buffer_floats)
            fitting = middle;
        else
            too_long = middle;
    }
    job->step = kiln_groups_of(whole, kiln_groups_of(whole, fitting)) * unit;
    lay_out_buffers(chain, job->step, job->offsets);
}

/* The lines of `source` under the windows of some lines of `stage`, or the nearest if those are all padding. */
static kiln_range lines_read(const kiln_stage *stage, const kiln_stage *source, kiln_range lines) {
    const ptrdiff_t first = lines.begin % stage->height * stage->stride - stage->before;
    const ptrdiff_t end = (lines.end - 1) % stage->height * stage->stride - stage->before + stage->span;
    return (kiln_range){
        lines.begin / stage->height * source->height + kiln_most(kiln_least(first, source->height - 1), 0),
        (lines.end - 1) / stage->height * source->height + kiln_least(kiln_most(end, 1), source->height)};
}

/* Given the last stage's lines in `wanted`, fills in those of the others. Lines that are `held` want nothing. */
static void want_lines(const kiln_chain_plan *chain, const kiln_range held[], kiln_range wanted[]) {
    for (int i = 0; i + 1 < chain->stage_count; i++)
        wanted[i] = (kiln_range){PTRDIFF_MAX, 0};
    for (int i = chain->stage_count - 1; i > 0; i--) {
        const kiln_stage *stage = &chain->stages[i];
        if (wanted[i].end == 0) continue;
        /* A stage with nothing to make now still keeps its sources from dropping what it will need next. */
        const kiln_range fresh = {kiln_least(kiln_most(wanted[i].begin, held[i].end), wanted[i].end - 1),
                                  wanted[i].end};
        for (const kiln_link *link = stage->links; link < stage->links + stage->link_count; link++) {
            const kiln_range read =
                link->input == KILN_LINK_X ? lines_read(stage, &chain->stages[link->stage], fresh) : fresh;
            wanted[link->stage].begin = kiln_least(wanted[link->stage].begin, read.begin);
            wanted[link->stage].end = kiln_most(wanted[link->stage].end, read.end);
        }
    }
}

static void run_stage(const kiln_thread *thread, const kiln_stage *stage, kiln_range lines, const kiln_matrix results[],
                      kiln_matrix y) {
    kiln_layer layer = *stage->layer;
    kiln_operand operands[KILN_MOST_OPERANDS];
    for (int i = 0; i < layer.map.operand_count; i++)
        operands[i] = layer.map.operands[i];
    layer.map.operands = operands;
    for (const kiln_link *link = stage->links; link < stage->links + stage->link_count; link++) {
        kiln_matrix *input = link->input == KILN_LINK_X        ? &layer.x
                             : link->input == KILN_LINK_ADDEND ? &layer.addend
                                                               : &operands[link->input].matrix;
        *input = (kiln_matrix){results[link->stage].values + link->column, results[link->stage].row};
    }
    layer.rows = (kiln_range){lines.begin * stage->line, lines.end * stage->line};
    layer.y = y;
    stage->kernel(thread, &layer);
}

static void do_chain_band(const kiln_thread *thread, const void *untyped, ptrdiff_t index) {
    const chain_job *job = untyped;
    const kiln_chain_plan *chain = job->chain;
    const int last = chain->stage_count - 1;
    const ptrdiff_t height = chain->stages[last].height;
    const kiln_range band = kiln_share(chain->images * height, job->bands, index);
    kiln_range held[KILN_MOST_STAGES], wanted[KILN_MOST_STAGES];
    kiln_matrix results[KILN_MOST_STAGES];
    memset(held, 0, chain->stage_count * sizeof *held);
    for (ptrdiff_t line = band.begin; line < band.end; line = wanted[last].end) {
        const ptrdiff_t limit = line - line % height + kiln_most(job->step, height);
        wanted[last] = (kiln_range){line, kiln_least(kiln_least(line + job->step, limit), band.end)};
        want_lines(chain, held, wanted);
        for (int i = 0; i < last; i++) {
            const kiln_stage *stage = &chain->stages[i];
            const ptrdiff_t line_floats = stage->line * stage->row;
            float *buffer = thread->scratch + chain->kernel_floats + job->offsets[stage->buffer];
            if (wanted[i].end == 0) wanted[i].begin = 0; /* Its images have no lines. */
            kiln_range fresh = wanted[i];
            if (held[i].end > fresh.begin) {
                fresh.begin = kiln_least(held[i].end, fresh.end);
                memmove(buffer, buffer + (wanted[i].begin - held[i].begin) * line_floats,
                        (fresh.begin - wanted[i].begin) * line_floats * sizeof(float));
            }
            results[i] =
                (kiln_matrix){(float *)((uintptr_t)buffer - wanted[i].begin * line_floats * sizeof(float)), stage->row};
            if (fresh.begin < fresh.end) run_stage(thread, stage, fresh, results, results[i]);
            held[i] = stage->reach > 0 ? wanted[i] : (kiln_range){0, 0};
        }
        run_stage(thread, &chain->stages[last], wanted[last], results, chain->stages[last].layer->y);
    }
}

/* How many bands to cut. With only one, the threads share each stage instead. */
static ptrdiff_t count_bands(const kiln_thread *thread, const kiln_chain_plan *chain) {
    const ptrdiff_t lines = chain->images * last_stage(chain)->height;
    double cycles = 0, cycles_at_an_edge = 0;
    ptrdiff_t most = lines;
    for (const kiln_stage *stage = chain->stages; stage <= last_stage(chain); stage++) {
        const kiln_weights *weights = &stage->layer->weights;
        const ptrdiff_t rows = chain->images * stage->height * stage->line;
        cycles += (double)stage->cycles * rows;
        cycles_at_an_edge += (double)stage->cycles * kiln_least(stage->reach, stage->height) * stage->line;
        most = kiln_least(most, rows / kiln_least_share(kiln_panel_count(weights) * weights->panel_bytes));
    }
    const int threads = kiln_threads_for(thread, cycles);
    if (threads == 1 || most < threads) return 1;
    /* Short bands let the others make up for a slow thread. They are cut only while that costs next to nothing. */
    ptrdiff_t bands = threads;
    while (bands < 8 * threads && 8 * bands <= most && cycles > 2e5 * bands &&
           (chain->images % (2 * bands) == 0 || 2 * bands * cycles_at_an_edge < 0.02 * cycles))
        bands *= 2;
    return chain->images % bands == 0 || (bands - 1) * cycles_at_an_edge < 0.4 * cycles ? bands : 1;
}

KILN_API void kiln_chain(const kiln_thread *thread, const kiln_chain_plan *chain) {
    if (chain->images == 0 || last_stage(chain)->height == 0 || last_stage(chain)->line == 0) return;
    chain_job job = {.chain = chain, .bands = count_bands(thread, chain)};
    choose_step(&job);
    if (job.bands == 1)
        do_chain_band(thread, &job, 0);
    else
        kiln_run(thread, do_chain_band, &job, job.bands);
}

static void do_elementwise_rows(const kiln_thread *thread, const void *job, ptrdiff_t begin, ptrdiff_t end) {
    (void)thread;
    const kiln_layer *layer = job;
    const kiln_range rows = {layer->rows.begin + begin, layer->rows.begin + end};
    layer->map.function(layer->map.operands, rows, (kiln_range){0, layer->weights.columns},
                        kiln_element(layer->y, rows.begin, 0), layer->y.row);
}

KILN_API void kiln_elementwise(const kiln_thread *thread, const kiln_layer *layer) {
    kiln_split(thread, do_elementwise_rows, layer, layer->rows.end - layer->rows.begin,
               4 + 0.25 * layer->weights.columns);
}
