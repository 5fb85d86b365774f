/* Between NumPy's arrays of strings and arrays of kiln_string. crossing.py calls these with the interpreter's lock
 * held, on dense arrays of one shape. They use only CPython's stable ABI, declared here so that its headers are not
 * needed. */
#include "text.h"

typedef struct PyObject PyObject;

typedef struct {
    void *buf;
    PyObject *obj;
    ptrdiff_t len, itemsize;
    int readonly, ndim;
    void *format, *shape, *strides, *suboffsets, *internal;
} Py_buffer;

extern PyObject PyBytes_Type, PyUnicode_Type;
int PyObject_GetBuffer(PyObject *, Py_buffer *, int), PyObject_IsInstance(PyObject *, PyObject *);
int PyBytes_AsStringAndSize(PyObject *, const char **, ptrdiff_t *);
void PyBuffer_Release(Py_buffer *), Py_DecRef(PyObject *);
const char *PyUnicode_AsUTF8AndSize(PyObject *, ptrdiff_t *);
PyObject *PyBytes_FromStringAndSize(const char *, ptrdiff_t), *PyObject_Type(PyObject *);

#define KILN_EXPORTED __attribute__((visibility("default")))

/* Converts element `index`, and says whether it could. */
typedef bool element_converter(const Py_buffer *from, void *to, ptrdiff_t index);

KILN_INLINE int convert_array(PyObject *source, PyObject *target, element_converter *convert) {
    enum { WRITABLE = 1, SHAPED = 8 };
    Py_buffer from, to;
    if (PyObject_GetBuffer(source, &from, SHAPED)) return -1;
    bool succeeded = PyObject_GetBuffer(target, &to, SHAPED | WRITABLE) == 0;
    if (succeeded) {
        for (ptrdiff_t index = 0, count = to.len / to.itemsize; succeeded && index < count; index++)
            succeeded = convert(&from, to.buf, index);
        PyBuffer_Release(&to);
    }
    PyBuffer_Release(&from);
    return succeeded ? 0 : -1;
}

static bool address_object(const Py_buffer *from, void *to, ptrdiff_t index) {
    PyObject *item = ((PyObject **)from->buf)[index], *type = PyObject_Type(item);
    const bool is_str =
        type == &PyUnicode_Type || (type != &PyBytes_Type && PyObject_IsInstance(item, &PyUnicode_Type) > 0);
    Py_DecRef(type);
    const char *data;
    ptrdiff_t size;
    if (is_str ? !(data = PyUnicode_AsUTF8AndSize(item, &size)) : PyBytes_AsStringAndSize(item, &data, &size))
        return false;
    ((kiln_string *)to)[index] = (kiln_string){(const uint8_t *)data, size};
    return true;
}

/* An array of bytes or str. A str keeps its UTF-8 for as long as it lives. */
KILN_EXPORTED int kiln_address_objects(PyObject *objects, PyObject *addresses) {
    return convert_array(objects, addresses, address_object);
}

static bool address_padded(const Py_buffer *from, void *to, ptrdiff_t index) {
    kiln_string x = {(const uint8_t *)from->buf + index * from->itemsize, from->itemsize};
    while (x.size >= 8 && !kiln_little_endian(x.data + x.size - 8, 8))
        x.size -= 8;
    while (x.size && !x.data[x.size - 1])
        x.size--;
    ((kiln_string *)to)[index] = x;
    return true;
}

/* An array of dtype S, whose strings NumPy pads with zeros. */
KILN_EXPORTED int kiln_address_padded(PyObject *padded, PyObject *addresses) {
    return convert_array(padded, addresses, address_padded);
}

static bool copy_string(const Py_buffer *from, void *to, ptrdiff_t index) {
    const kiln_string x = ((const kiln_string *)from->buf)[index];
    PyObject **place = (PyObject **)to + index, *copy = PyBytes_FromStringAndSize((const char *)x.data, x.size);
    if (!copy) return false;
    Py_DecRef(*place);
    *place = copy;
    return true;
}

KILN_EXPORTED int kiln_copy_strings(PyObject *addresses, PyObject *objects) {
    return convert_array(addresses, objects, copy_string);
}
