/* Makes a generated function a Python built-in. It uses only CPython's stable ABI, which is declared here so that no
 * Python headers need be installed. */
#include <stdlib.h>

#include "context.h"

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

enum { PyBUF_WRITABLE = 1, PyBUF_ND = 8, METH_FASTCALL = 0x80 };

extern PyObject *PyExc_TypeError;
void Py_IncRef(PyObject *), Py_DecRef(PyObject *), PyBuffer_Release(Py_buffer *), PyErr_Clear(void);
void PyErr_SetString(PyObject *, const char *), PyErr_SetObject(PyObject *, PyObject *);
void *PyEval_SaveThread(void), PyEval_RestoreThread(void *), *PyCapsule_GetPointer(PyObject *, const char *);
int PyObject_GetBuffer(PyObject *, Py_buffer *, int), PyTuple_SetItem(PyObject *, ptrdiff_t, PyObject *);
PyObject *PyTuple_New(ptrdiff_t), *PyTuple_GetItem(PyObject *, ptrdiff_t), *PyLong_FromLongLong(long long);
PyObject *PyObject_CallFunctionObjArgs(PyObject *, ...), *PyErr_NoMemory(void);
PyObject *PyUnicode_DecodeUTF8(const char *, ptrdiff_t, const char *);
PyObject *PyCapsule_New(void *, const char *, void (*)(PyObject *));
PyObject *PyCFunction_NewEx(PyMethodDef *, PyObject *, PyObject *);

/* Mirrored in executable.py, which fills it in. */
typedef struct {
    kiln_routine *function;
    const void *const *constants;
    double *seconds;
    const int *ranks, *widths; /* Of the inputs, then the outputs. */
    const bool *batched;       /* For each input, if there is a `least_rows`. */
    int inputs, outputs, dimensions, slots, threads;
    int least_rows; /* In a part of the batch that one thread runs by itself. 0 if the batch may not be parted. */
    PyObject *dtypes, *empty, *make_dense, *error;
} kiln_program;

/* Calls that overlap each get an instance of their own. */
typedef struct instance {
    kiln_context context;
    struct instance *next;
    struct instance *parts[KILN_MAX_THREADS]; /* For parts of a batch, each on one of this instance's threads. */
    kiln_slot slots[];
} instance;

typedef struct {
    kiln_program program;
    PyObject *owner; /* Keeps alive all that `program` points to. */
    instance *idle;  /* Guarded by the interpreter's lock. */
} binding;

static instance *new_instance(const kiln_program *program, int threads) {
    instance *made;
    const size_t bytes = sizeof(instance) + program->slots * sizeof(kiln_slot);
    if (posix_memalign((void **)&made, _Alignof(instance), bytes)) return NULL;
    kiln_context *context = &((instance *)memset(made, 0, bytes))->context;
    context->allocator = kiln_heap();
    context->slots = made->slots;
    context->slot_count = program->slots;
    context->constants = program->constants;
    context->seconds = program->seconds;
    kiln_open(context, threads, NULL, 0);
    return made;
}

static void free_instance(instance *self) {
    for (int i = 0; i < KILN_MAX_THREADS && self->parts[i]; i++)
        free_instance(self->parts[i]);
    kiln_close(&self->context);
    free(self);
}

static instance *take_instance(binding *self) {
    instance *taken = self->idle;
    if (!taken) return new_instance(&self->program, self->program.threads);
    self->idle = taken->next;
    return taken;
}

/* One run of the function. Its tensors are the inputs, then the outputs. */
typedef struct {
    const kiln_program *program;
    kiln_context *context;
    kiln_tensor *tensors;
    kiln_status status;
} part;

static bool view_input(const kiln_program *program, int index, PyObject *array, Py_buffer *view) {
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

/* The parts' results, joined along the first axis. */
static PyObject *copy_output(const kiln_program *program, int index, const part *parts, int count) {
    const int place = program->inputs + index, rank = program->ranks[place];
    PyObject *shape = PyTuple_New(rank), *dtype = PyTuple_GetItem(program->dtypes, index);
    if (!shape) return NULL;
    for (int axis = 0; axis < rank; axis++) {
        int64_t size = 0;
        for (int i = 0; i < (axis ? 1 : count); i++)
            size += parts[i].tensors[place].shape[axis];
        PyTuple_SetItem(shape, axis, PyLong_FromLongLong(size));
    }
    PyObject *array = PyObject_CallFunctionObjArgs(program->empty, shape, dtype, NULL);
    Py_DecRef(shape);
    Py_buffer view;
    if (!array || PyObject_GetBuffer(array, &view, PyBUF_WRITABLE)) {
        Py_DecRef(array);
        return NULL;
    }
    char *to = view.buf;
    for (int i = 0; i < count; i++) {
        const ptrdiff_t bytes = bytes_in(program, place, &parts[i].tensors[place], 0);
        to = (char *)memcpy(to, parts[i].tensors[place].data, bytes) + bytes;
    }
    PyBuffer_Release(&view);
    return array;
}

static PyObject *copy_outputs(const kiln_program *program, const part *parts, int count) {
    PyObject *arrays = PyTuple_New(program->outputs);
    for (int index = 0; arrays && index < program->outputs; index++) {
        PyObject *array = copy_output(program, index, parts, count);
        if (!array) {
            Py_DecRef(arrays);
            return NULL;
        }
        PyTuple_SetItem(arrays, index, array);
    }
    return arrays;
}

static PyObject *raise_failure(const kiln_program *program, const char *message) {
    PyObject *text = PyUnicode_DecodeUTF8(message, strlen(message), "replace");
    if (text) PyErr_SetObject(program->error, text);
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
        if (!whole->parts[i] && !(whole->parts[i] = new_instance(program, 1))) return 1;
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
    kiln_run(&(kiln_thread){&whole->context.pool, NULL}, run_part, parts, count);
    PyEval_RestoreThread(interpreter);
    for (int i = 0; i < count; i++)
        if (parts[i].status)
            return count > 1 ? run_in_parts(program, whole, views, 1) : raise_failure(program, whole->context.message);
    return copy_outputs(program, parts, count);
}

static PyObject *run(binding *self, const Py_buffer *views) {
    instance *mine = take_instance(self);
    if (!mine) return PyErr_NoMemory();
    PyObject *result = run_in_parts(&self->program, mine, views, count_parts(&self->program, mine, views));
    mine->next = self->idle;
    self->idle = mine;
    return result;
}

static PyObject *call(PyObject *capsule, PyObject *const *arrays, ptrdiff_t count) {
    binding *self = PyCapsule_GetPointer(capsule, NULL);
    if (count != self->program.inputs) {
        PyErr_SetString(PyExc_TypeError, "this is not the number of arrays that was compiled for");
        return NULL;
    }
    Py_buffer views[count + 1];
    int viewed = 0;
    while (viewed < count && view_input(&self->program, viewed, arrays[viewed], &views[viewed]))
        viewed++;
    PyObject *result = viewed == count ? run(self, views) : NULL;
    while (viewed)
        PyBuffer_Release(&views[--viewed]);
    return result;
}

static void unbind(PyObject *capsule) {
    binding *self = PyCapsule_GetPointer(capsule, NULL);
    for (instance *next; self->idle; self->idle = next) {
        next = self->idle->next;
        free_instance(self->idle);
    }
    Py_DecRef(self->owner);
    free(self);
}

PyObject *kiln_bind(const kiln_program *program, PyObject *owner) {
    static PyMethodDef definition = {"native_function", call, METH_FASTCALL, NULL};
    binding *self = malloc(sizeof *self);
    PyObject *capsule = self ? PyCapsule_New(self, NULL, unbind) : NULL;
    if (!capsule) {
        free(self);
        return PyErr_NoMemory();
    }
    *self = (binding){*program, owner, NULL};
    Py_IncRef(owner);
    PyObject *function = PyCFunction_NewEx(&definition, capsule, NULL);
    Py_DecRef(capsule);
    return function;
}
