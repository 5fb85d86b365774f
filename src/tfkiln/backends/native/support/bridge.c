/* Makes a generated function a Python built-in. It uses only the stable ABIs of CPython and NumPy, which are declared
 * here so that no headers need be installed. */
#include <stdlib.h>
#ifdef __linux__
#include <sys/mman.h>
#endif

#include "context.h"
#include "sizes.h"

typedef struct PyObject PyObject;

typedef struct {
    void *buf;
    PyObject *obj;
    ptrdiff_t len, itemsize;
    int readonly, ndim;
    char *format;
    ptrdiff_t *shape, *strides, *suboffsets;
    void *internal;
} Py_buffer;

typedef struct {
    const char *name;
    PyObject *(*method)(PyObject *self, PyObject *const *arguments, ptrdiff_t count);
    int flags;
    const char *doc;
} PyMethodDef;

/* What follows the head of a NumPy array. Reading it takes a tenth of the time that the buffer protocol does. */
typedef struct {
    char *data;
    int rank;
    ptrdiff_t *shape, *strides;
    PyObject *base, *dtype;
    int flags;
} ndarray;

enum { PyBUF_ND = 8, METH_FASTCALL = 0x80, NPY_CONTIGUOUS_AND_ALIGNED = 0x101 };

extern PyObject *PyExc_TypeError, _Py_NoneStruct;
void Py_IncRef(PyObject *), Py_DecRef(PyObject *), PyBuffer_Release(Py_buffer *), PyErr_Clear(void);
void PyErr_SetString(PyObject *, const char *), PyErr_SetObject(PyObject *, PyObject *);
void *PyEval_SaveThread(void), PyEval_RestoreThread(void *), *PyCapsule_GetPointer(PyObject *, const char *);
int PyObject_GetBuffer(PyObject *, Py_buffer *, int), PyTuple_SetItem(PyObject *, ptrdiff_t, PyObject *);
PyObject *PyTuple_New(ptrdiff_t), *PyTuple_GetItem(PyObject *, ptrdiff_t), *PyLong_FromLongLong(long long);
PyObject *PyObject_CallFunctionObjArgs(PyObject *, ...), *PyErr_NoMemory(void), *PyObject_Type(PyObject *);
PyObject *PyUnicode_DecodeUTF8(const char *, ptrdiff_t, const char *);
PyObject *PyCapsule_New(void *, const char *, void (*)(PyObject *));
PyObject *PyObject_CallFunction(PyObject *, const char *, ...);
int PyGILState_Ensure(void);
void PyGILState_Release(int), PyErr_Fetch(PyObject **, PyObject **, PyObject **);
void PyErr_Restore(PyObject *, PyObject *, PyObject *);
PyObject *PyCFunction_NewEx(PyMethodDef *, PyObject *, PyObject *);

/* Mirrored in executable.py, which fills it in. */
typedef struct {
    kiln_routine *function;
    const void *const *constants;
    double *seconds;
    const int *ranks, *widths; /* Of the inputs, then the outputs. */
    const bool *batched;       /* For each input, if there is a `least_rows`. */
    int inputs, outputs, dimensions, slots, threads;
    int least_rows;       /* In a part of the batch that one thread runs by itself. 0 if the batch may not be parted. */
    ptrdiff_t head_bytes; /* Of any Python object. */
    kiln_workers *workers;
    PyObject *ndarray, *dtypes; /* Of the inputs, then the outputs. */
    PyObject *empty, *adopt, *make_dense, *error;
    PyObject *check;  /* Raises if the call should stop. */
    PyObject *finish; /* None, or what to call on the results while the memory that they may point into still holds. */
} kiln_program;

typedef struct {
    PyObject *type, *value, *traceback;
} exception;

/* Calls that overlap each get an instance of their own. */
typedef struct instance {
    kiln_context context;
    const kiln_program *program;
    exception raised; /* By Python code that the present call has run. */
    uint64_t last_used;
    void **results; /* For each output, the block that the present call has allocated for it, if any. */
    struct instance *next;
    struct instance *parts[KILN_MAX_THREADS]; /* For parts of a batch, each on one of this instance's threads. */
    kiln_slot slots[];
} instance;

/* Guarded by the interpreter's lock. */
typedef struct {
    kiln_program program;
    PyObject *owner; /* Keeps alive all that `program` points to. */
    instance *idle;  /* The last used comes first. */
    uint64_t calls;
} binding;

/* An instance goes, with its memory, once so many calls have done without it. */
enum { CALLS_TO_RETIRE = 32 };

/* Takes over what a Python function returned. If it raised, the exception is kept for when the call has unwound. */
static bool succeeded(instance *self, PyObject *returned) {
    if (!returned && !self->raised.type) PyErr_Fetch(&self->raised.type, &self->raised.value, &self->raised.traceback);
    PyErr_Clear();
    Py_DecRef(returned);
    return returned != NULL;
}

/* Running any Python function on the main thread also runs the handlers of pending signals, such as Ctrl-C's. */
static bool should_stop(void *user) {
    instance *self = user;
    const int state = PyGILState_Ensure();
    const bool may_go_on = succeeded(self, PyObject_CallFunctionObjArgs(self->program->check, NULL));
    PyGILState_Release(state);
    return !may_go_on;
}

/* `session` is the address of a Python function. */
static bool call_host(void *user, int64_t session, int64_t number, int64_t *words) {
    const int state = PyGILState_Ensure();
    PyObject *answer = (PyObject *)(intptr_t)session;
    const bool answered = succeeded(user, PyObject_CallFunction(answer, "nn", (ptrdiff_t)number, (ptrdiff_t)words));
    PyGILState_Release(state);
    return answered;
}

/* A large output is computed in the memory that its array will have. Copying a small one costs less than that. */
enum { LEAST_UNCOPIED_BYTES = 128 << 10, PAGE = 4 << 10, HUGE_PAGE = 2 << 20 };

static void *allocate_result(void *user, int index, int64_t bytes) {
    if (bytes < LEAST_UNCOPIED_BYTES || bytes >= KILN_LARGEST) return NULL;
    void *block = ((instance *)user)->results[index] = malloc(bytes + KILN_CACHE_LINE);
#ifdef MADV_HUGEPAGE /* As NumPy does for its own arrays. */
    if (block && bytes >= 2 * HUGE_PAGE) madvise(kiln_aligned(block, PAGE), bytes - PAGE, MADV_HUGEPAGE);
#endif
    return block ? kiln_aligned(block, KILN_CACHE_LINE) : NULL;
}

static void free_result(PyObject *capsule) { free(PyCapsule_GetPointer(capsule, NULL)); }

/* A part of a batch is cancelled with the `whole`, which is NULL for any other instance. */
static instance *new_instance(const kiln_program *program, instance *whole) {
    instance *made;
    const size_t bytes = sizeof(instance) + program->slots * sizeof(kiln_slot) + program->outputs * sizeof(void *);
    if (posix_memalign((void **)&made, _Alignof(instance), bytes)) return NULL;
    kiln_context *context = &((instance *)memset(made, 0, bytes))->context;
    made->program = program;
    made->results = (void **)(made->slots + program->slots);
    context->allocator = kiln_heap();
    context->allocate_result = whole ? NULL : allocate_result;
    context->may_shrink = true;
    context->slots = made->slots;
    context->slot_count = program->slots;
    context->constants = program->constants;
    context->seconds = program->seconds;
    context->call_host = call_host;
    context->cancellation.should_stop = should_stop;
    context->cancellation.user = whole ? whole : made;
    kiln_open(context, whole ? 1 : program->threads, NULL, 0);
    kiln_pool_share(&context->pool, program->workers);
    if (whole) context->pool.cancellation = &whole->context.cancellation;
    kiln_tidy(context);
    return made;
}

static void free_instance(instance *self) {
    for (int i = 0; i < KILN_MAX_THREADS && self->parts[i]; i++)
        free_instance(self->parts[i]);
    kiln_close(&self->context);
    free(self);
}

/* Frees the idle instances that have not been used since call number `since`. */
static void retire_instances(binding *self, uint64_t since) {
    instance **link = &self->idle;
    while (*link && (*link)->last_used >= since)
        link = &(*link)->next;
    for (instance *retired; (retired = *link); free_instance(retired))
        *link = retired->next;
}

static instance *take_instance(binding *self) {
    instance *taken = self->idle;
    if (!taken) return new_instance(&self->program, NULL);
    self->idle = taken->next;
    return taken;
}

/* The outputs have been copied, so what an unusually large call took goes back at once. */
static void put_instance_back(binding *self, instance *used) {
    for (int i = 0; i < self->program.outputs; i++) {
        free(used->results[i]);
        used->results[i] = NULL;
    }
    kiln_tidy(&used->context);
    for (int i = 0; i < KILN_MAX_THREADS && used->parts[i]; i++)
        kiln_tidy(&used->parts[i]->context);
    used->last_used = ++self->calls;
    used->next = self->idle;
    self->idle = used;
    if (self->calls % CALLS_TO_RETIRE == 0) retire_instances(self, self->calls - CALLS_TO_RETIRE);
}

/* One run of the function. Its tensors are the inputs, then the outputs. */
typedef struct {
    const kiln_program *program;
    kiln_context *context;
    kiln_tensor *tensors;
    kiln_status status;
} part;

static const ndarray *fields_of(const kiln_program *program, PyObject *array) {
    return (const ndarray *)((const char *)array + program->head_bytes);
}

/* For a plain array that is just as the code takes it. The caller of the built-in keeps it alive. */
static bool view_directly(const kiln_program *program, int index, PyObject *array, Py_buffer *view, ptrdiff_t *shape) {
    PyObject *type = PyObject_Type(array);
    Py_DecRef(type);
    if (type != program->ndarray) return false;
    const ndarray *fields = fields_of(program, array);
    if (fields->dtype != PyTuple_GetItem(program->dtypes, index) || fields->rank != program->ranks[index]) return false;
    for (int axis = 0; axis < fields->rank; axis++)
        shape[axis] = fields->shape[axis];
    *view = (Py_buffer){.buf = fields->data, .shape = shape};
    return (fields->flags & NPY_CONTIGUOUS_AND_ALIGNED) == NPY_CONTIGUOUS_AND_ALIGNED;
}

static bool view_input(const kiln_program *program, int index, PyObject *array, Py_buffer *view, ptrdiff_t *shape) {
    if (view_directly(program, index, array, view, shape)) return true;
    const bool dense = PyObject_GetBuffer(array, view, PyBUF_ND) == 0;
    if (!dense || (uintptr_t)view->buf % kiln_least(program->widths[index], 8)) {
        dense ? PyBuffer_Release(view) : PyErr_Clear();
        PyObject *copy = PyObject_CallFunctionObjArgs(program->make_dense, array, NULL);
        const bool viewed = copy && PyObject_GetBuffer(copy, view, PyBUF_ND) == 0;
        Py_DecRef(copy);
        if (!viewed) return false;
    }
    if (view->ndim == program->ranks[index] && view->itemsize == program->widths[index]) return true;
    PyBuffer_Release(view);
    PyErr_SetString(PyExc_TypeError, "an array does not have the rank and dtype that were compiled for");
    return false;
}

static ptrdiff_t bytes_in(const kiln_program *program, int index, const kiln_tensor *tensor, int first_axis) {
    ptrdiff_t bytes = program->widths[index];
    for (int axis = first_axis; axis < program->ranks[index]; axis++)
        bytes *= tensor->shape[axis];
    return bytes;
}

/* The array that takes over the block in which an output lies. */
static PyObject *adopt_output(instance *self, int index, const kiln_tensor *tensor, PyObject *shape, PyObject *dtype) {
    PyObject *owner = PyCapsule_New(self->results[index], NULL, free_result);
    if (!owner) return NULL;
    self->results[index] = NULL;
    const ptrdiff_t bytes = bytes_in(self->program, self->program->inputs + index, tensor, 0);
    PyObject *array =
        PyObject_CallFunction(self->program->adopt, "OnnOO", owner, (ptrdiff_t)tensor->data, bytes, shape, dtype);
    Py_DecRef(owner);
    return array;
}

/* The parts' results, joined along the first axis. */
static PyObject *copy_output(instance *whole, int index, const part *parts, int count) {
    const kiln_program *program = whole->program;
    const int place = program->inputs + index, rank = program->ranks[place];
    PyObject *shape = PyTuple_New(rank), *dtype = PyTuple_GetItem(program->dtypes, place);
    if (!shape) return NULL;
    for (int axis = 0; axis < rank; axis++) {
        int64_t size = 0;
        for (int i = 0; i < (axis ? 1 : count); i++)
            size += parts[i].tensors[place].shape[axis];
        PyTuple_SetItem(shape, axis, PyLong_FromLongLong(size));
    }
    if (whole->results[index]) {
        PyObject *adopted = adopt_output(whole, index, &parts->tensors[place], shape, dtype);
        Py_DecRef(shape);
        return adopted;
    }
    PyObject *array = PyObject_CallFunctionObjArgs(program->empty, shape, dtype, NULL);
    Py_DecRef(shape);
    if (!array) return NULL;
    char *to = fields_of(program, array)->data;
    for (int i = 0; i < count; i++) {
        const ptrdiff_t bytes = bytes_in(program, place, &parts[i].tensors[place], 0);
        to = (char *)memcpy(to, parts[i].tensors[place].data, bytes) + bytes;
    }
    return array;
}

static PyObject *copy_outputs(instance *whole, const part *parts, int count) {
    const kiln_program *program = whole->program;
    PyObject *arrays = PyTuple_New(program->outputs);
    for (int index = 0; arrays && index < program->outputs; index++) {
        PyObject *array = copy_output(whole, index, parts, count);
        if (!array) {
            Py_DecRef(arrays);
            return NULL;
        }
        PyTuple_SetItem(arrays, index, array);
    }
    return arrays;
}

static PyObject *raise_failure(instance *self, const char *message) {
    if (self->raised.type) {
        PyErr_Restore(self->raised.type, self->raised.value, self->raised.traceback);
        self->raised = (exception){0};
        return NULL;
    }
    PyObject *text = PyUnicode_DecodeUTF8(message, strlen(message), "replace");
    if (text) PyErr_SetObject(self->program->error, text);
    Py_DecRef(text);
    return NULL;
}

/* The rows of the batch, or 0 if the inputs disagree about them. */
static ptrdiff_t batch_rows(const kiln_program *program, const Py_buffer *views) {
    ptrdiff_t rows = -1;
    for (int index = 0; index < program->inputs; index++)
        if (program->batched[index]) rows = rows < 0 || rows == views[index].shape[0] ? views[index].shape[0] : 0;
    return rows;
}

/* One for each thread, if the parts are long enough and the longest is at most a fifth above the mean. */
static int count_parts(const kiln_program *program, instance *whole, const Py_buffer *views) {
    const int threads = whole->context.pool.threads;
    if (!program->least_rows || threads == 1) return 1;
    const ptrdiff_t rows = batch_rows(program, views);
    if (rows < threads * program->least_rows || kiln_round_up(rows, threads) > rows + rows / 5) return 1;
    for (int i = 0; i < threads; i++)
        if (!whole->parts[i] && !(whole->parts[i] = new_instance(program, whole))) return 1;
    return threads;
}

/* Describes the inputs of part `number` of `count`. `shape` has room for the sizes of all the tensors. */
static void describe_part(const part *self, const Py_buffer *views, int number, int count, int64_t *shape) {
    const kiln_program *program = self->program;
    for (int index = 0; index < program->inputs + program->outputs; shape += program->ranks[index++]) {
        kiln_tensor *tensor = &self->tensors[index];
        *tensor = (kiln_tensor){NULL, shape};
        if (index >= program->inputs) continue;
        tensor->data = views[index].buf;
        for (int axis = 0; axis < program->ranks[index]; axis++)
            shape[axis] = views[index].shape[axis];
        if (count == 1 || !program->batched[index]) continue;
        const kiln_range rows = kiln_share(shape[0], count, number);
        tensor->data = (const char *)tensor->data + rows.begin * bytes_in(program, index, tensor, 1);
        shape[0] = rows.end - rows.begin;
    }
}

static void run_part(const kiln_thread *thread, const void *parts, ptrdiff_t number) {
    (void)thread;
    part *self = (part *)parts + number;
    self->status = self->program->function(self->context, self->tensors, self->tensors + self->program->inputs);
}

/* If a part fails, the batch is run whole, so that the message speaks of what was fed. */
static PyObject *run_in_parts(const kiln_program *program, instance *whole, const Py_buffer *views, int count) {
    kiln_tensor tensors[count][program->inputs + program->outputs + 1];
    int64_t dimensions[count][program->dimensions + 1];
    part parts[count];
    for (int i = 0; i < count; i++) {
        parts[i] = (part){program, &(count > 1 ? whole->parts[i] : whole)->context, tensors[i], KILN_OK};
        describe_part(&parts[i], views, i, count, dimensions[i]);
    }
    void *interpreter = PyEval_SaveThread();
    kiln_pool_begin_call(&whole->context.pool);
    kiln_run(&(kiln_thread){&whole->context.pool, NULL}, run_part, parts, count);
    kiln_pool_end_call(&whole->context.pool);
    PyEval_RestoreThread(interpreter);
    if (whole->raised.type || whole->context.cancellation.is_set) return raise_failure(whole, "the call was cancelled");
    for (int i = 0; i < count; i++)
        if (parts[i].status)
            return count > 1 ? run_in_parts(program, whole, views, 1) : raise_failure(whole, whole->context.message);
    return copy_outputs(whole, parts, count);
}

static PyObject *run(binding *self, const Py_buffer *views) {
    instance *mine = take_instance(self);
    if (!mine) return PyErr_NoMemory();
    PyObject *result = run_in_parts(&self->program, mine, views, count_parts(&self->program, mine, views));
    if (result && self->program.finish != &_Py_NoneStruct) {
        PyObject *finished = PyObject_CallFunctionObjArgs(self->program.finish, result, NULL);
        Py_DecRef(result);
        result = finished;
    }
    put_instance_back(self, mine);
    return result;
}

static PyObject *call(PyObject *capsule, PyObject *const *arrays, ptrdiff_t count) {
    binding *self = PyCapsule_GetPointer(capsule, NULL);
    if (count != self->program.inputs) {
        PyErr_SetString(PyExc_TypeError, "this is not the number of arrays that was compiled for");
        return NULL;
    }
    Py_buffer views[count + 1];
    ptrdiff_t shapes[self->program.dimensions + 1], *shape = shapes;
    int viewed = 0;
    while (viewed < count && view_input(&self->program, viewed, arrays[viewed], &views[viewed], shape))
        shape += self->program.ranks[viewed++];
    PyObject *result = viewed == count ? run(self, views) : NULL;
    while (viewed)
        PyBuffer_Release(&views[--viewed]);
    return result;
}

static void unbind(PyObject *capsule) {
    binding *self = PyCapsule_GetPointer(capsule, NULL);
    retire_instances(self, UINT64_MAX);
    Py_DecRef(self->owner);
    free(self);
}

void *kiln_bridge_workers(void) { return kiln_own_workers(); }

PyObject *kiln_bind(const kiln_program *program, PyObject *owner) {
    static PyMethodDef definition = {"native_function", call, METH_FASTCALL, NULL};
    binding *self = malloc(sizeof *self);
    PyObject *capsule = self ? PyCapsule_New(self, NULL, unbind) : NULL;
    if (!capsule) {
        free(self);
        return PyErr_NoMemory();
    }
    *self = (binding){*program, owner, NULL, 0};
    Py_IncRef(owner);
    PyObject *function = PyCFunction_NewEx(&definition, capsule, NULL);
    Py_DecRef(capsule);
    return function;
}
