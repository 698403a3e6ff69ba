// The Python face of the kernels. It knows nothing of torch: tensors arrive as addresses inside a program.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "program.h"

static const char POOL[] = "quantserve pool";

static void destroy_pool(PyObject *capsule) { pool_destroy(PyCapsule_GetPointer(capsule, POOL)); }

static PyObject *new_pool(PyObject *module, PyObject *arguments) {
    int threads;
    if (!PyArg_ParseTuple(arguments, "i", &threads)) return NULL;
    if (threads < 1) return PyErr_Format(PyExc_ValueError, "the kernels need a thread or more, not %d", threads);
    Pool *pool = pool_create(threads);
    return pool ? PyCapsule_New(pool, POOL, destroy_pool) : PyErr_NoMemory();
}

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    PyObject *found = PyList_New(0);
    const Isa *isa;
    for (int i = 0; found && (isa = supported_isa(i)); i++) {
        PyObject *entry = Py_BuildValue("si", isa->name, isa->tile_width);
        if (!entry || PyList_Append(found, entry)) Py_CLEAR(found);
        Py_XDECREF(entry);
    }
    return found;
}

// AMD's family 26 is Zen 5.
static PyObject *is_zen5(PyObject *module, PyObject *unused) {
#if defined(__x86_64__)
    unsigned signature, other;
    __cpuid(1, signature, other, other, other);
    const unsigned family = (signature >> 8 & 0xF) + (signature >> 20 & 0xFF);
    if (__builtin_cpu_is("amd") && family >= 26) Py_RETURN_TRUE;
#endif
    Py_RETURN_FALSE;
}

static PyObject *kernel_names(PyObject *module, PyObject *unused) {
#define NAME(kernel, Arguments) #kernel " "
    return PyUnicode_FromString(KERNELS(NAME));
}

static PyObject *run(PyObject *module, PyObject *arguments) {
    PyObject *capsule;
    int index;
    const char *program;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(arguments, "Oiy#", &capsule, &index, &program, &bytes)) return NULL;
    Pool *pool = PyCapsule_GetPointer(capsule, POOL);
    if (!pool) return NULL;
    const Isa *isa = supported_isa(index);
    if (!isa) return PyErr_Format(PyExc_ValueError, "there is no instruction set %d", index);
    pool_survive_fork(pool);
    PyThreadState *python = PyEval_SaveThread();
    Fault fault = run_program(isa, pool, (const int64_t *)program, bytes / sizeof(int64_t));
    PyEval_RestoreThread(python);
    if (fault) return PyErr_Format(PyExc_RuntimeError, "native kernels: %s", fault);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"new_pool", new_pool, METH_VARARGS, "Start a pool of this many threads, the caller's included."},
    {"instruction_sets", instruction_sets, METH_NOARGS, "Each usable one's name and tile width, fastest first."},
    {"is_zen5", is_zen5, METH_NOARGS, "Whether the processor is AMD's Zen 5, or a later one."},
    {"kernel_names", kernel_names, METH_NOARGS, "The kernels in the order of their numbers, between spaces."},
    {"run", run, METH_VARARGS, "Run a program on a pool with an instruction set, without the GIL."},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
