// The Python binding. setup.py compiles this file once for each instruction set, as the module MODULE.
// Tensors arrive as addresses, in the order in which __init__.py lists them.
#include <Python.h>
#include <pthread.h>

#include "curve.h"
#include "loss.h"
#include "softmax.h"

namespace {

class Arguments {
  PyObject* const* next;
  PyObject* const* end;

  PyObject* take() { return next < end ? *next++ : Py_None; }

 public:
  Arguments(PyObject* const* items, Py_ssize_t count) : next(items), end(items + count) {}

  int64_t integer() { return PyLong_AsLongLong(take()); }
  double real() { return PyFloat_AsDouble(take()); }

  // None is a tensor that was left out. Address 0 is one without memory, such as a fake tensor.
  template <class T>
  T* pointer() {
    PyObject* item = take();
    if (item == Py_None) return nullptr;
    void* address = PyLong_AsVoidPtr(item);
    if (!address && !PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "a tensor has no memory behind it");
    return static_cast<T*>(address);
  }

  template <class T>
  Matrix<T> matrix() {
    return {pointer<const T>(), integer(), integer(), integer(), integer()};
  }

  Tally tally() { return {pointer<int64_t>(), integer(), integer(), integer(), real()}; }
};

// Run a kernel without the interpreter lock, and return whether it succeeded.
template <class Kernel>
PyObject* run(Kernel kernel) {
  if (PyErr_Occurred()) return nullptr;
  bool succeeded = false, out_of_memory = false;
  PyThreadState* state = PyEval_SaveThread();
  try {
    succeeded = kernel();
  } catch (const std::bad_alloc&) {
    out_of_memory = true;
  }
  PyEval_RestoreThread(state);
  return out_of_memory ? PyErr_NoMemory() : PyBool_FromLong(succeeded);
}

struct LossForward {
  template <class T>
  static PyObject* call(const Matrix<T>& logits, int threads, Arguments& a) {
    LossInputs in{a.pointer<int64_t>(), a.pointer<int64_t>(), a.pointer<float>(), a.pointer<float>(), a.integer()};
    float *loss = a.pointer<float>(), *saved = a.pointer<float>();
    LossSpec spec{a.integer(), a.integer(), a.integer(), a.integer(), a.real(), a.real(), a.real()};
    Tally tally = a.tally();
    auto kernel = tally.words ? loss_forward<T, true> : loss_forward<T, false>;
    return run([&] { return kernel(logits, in, spec, tally, loss, saved, threads); });
  }
};

struct LossBackward {
  template <class T>
  static PyObject* call(const Matrix<T>& logits, int threads, Arguments& a) {
    const float *saved = a.pointer<float>(), *upstream = a.pointer<float>();
    int64_t upstream_stride = a.integer(), idk = a.integer();
    T* gradient = a.pointer<T>();
    return run([&] { return loss_backward(logits, saved, upstream, upstream_stride, idk, gradient, threads), true; });
  }
};

struct SoftmaxForward {
  template <class T>
  static PyObject* call(const Matrix<T>& logits, int threads, Arguments& a) {
    double temperature = a.real();
    T* out = a.pointer<T>();
    return run([&] { return softmax_forward(logits, temperature, out, threads), true; });
  }
};

struct SoftmaxBackward {
  template <class T>
  static PyObject* call(const Matrix<T>& logits, int threads, Arguments& a) {
    double temperature = a.real();
    T *upstream = a.pointer<T>(), *out = a.pointer<T>();
    return run([&] { return softmax_backward(logits, upstream, temperature, out, threads), true; });
  }
};

struct ScoreRows {
  template <class T>
  static PyObject* call(const Matrix<T>& logits, int threads, Arguments& a) {
    const int64_t* labels = a.pointer<int64_t>();
    int64_t idk = a.integer(), first_row = a.integer();
    double temperature = a.real();
    Tally tally = a.tally();
    Fields out{a.pointer<int64_t>(), a.pointer<bool>(),  a.pointer<float>(), a.pointer<float>(),
               a.pointer<float>(),   a.pointer<float>(), a.pointer<float>(), a.pointer<float>()};
    return run([&] { return score_rows(logits, labels, idk, temperature, tally, first_row, out, threads), true; });
  }
};

// These kernels' arguments begin with the dtype, the thread count and the logits.
template <class Entry>
PyObject* dispatch(PyObject*, PyObject* const* items, Py_ssize_t count) {
  Arguments a(items, count);
  int64_t dtype = a.integer();
  int threads = int(a.integer());
  switch (dtype) {
    case FLOAT16: return Entry::call(a.matrix<Float16>(), threads, a);
    case BFLOAT16: return Entry::call(a.matrix<BFloat16>(), threads, a);
    default: return Entry::call(a.matrix<float>(), threads, a);
  }
}

PyObject* pack(PyObject*, PyObject* const* items, Py_ssize_t count) {
  Arguments a(items, count);
  const float* key = a.pointer<float>();
  const bool* correct = a.pointer<bool>();
  int64_t rows = a.integer(), *packed = a.pointer<int64_t>();
  return run([&] { return pack_rows(key, correct, rows, packed), true; });
}

PyObject* unpack(PyObject*, PyObject* const* items, Py_ssize_t count) {
  Arguments a(items, count);
  int64_t *packed = a.pointer<int64_t>(), rows = a.integer();
  float* key = a.pointer<float>();
  int64_t* accepted = a.pointer<int64_t>();
  return PyErr_Occurred() ? nullptr : PyLong_FromLongLong(unpack_points(packed, rows, key, accepted));
}

PyObject* instruction_sets(PyObject*, PyObject*) {
#ifdef __x86_64__
  bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  if (avx2 && avx512) return Py_BuildValue("(sss)", "avx512", "avx2", "baseline");
  if (avx2) return Py_BuildValue("(ss)", "avx2", "baseline");
#endif
  return Py_BuildValue("(s)", "baseline");
}

PyMethodDef method(const char* name, PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t)) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function)), METH_FASTCALL, nullptr};
}

}  // namespace

#define JOIN(a, b) a##b
#define INIT(name) JOIN(PyInit_, name)

PyMODINIT_FUNC INIT(MODULE)() {
  static PyMethodDef methods[] = {
      method("loss_forward", dispatch<LossForward>),
      method("loss_backward", dispatch<LossBackward>),
      method("softmax_forward", dispatch<SoftmaxForward>),
      method("softmax_backward", dispatch<SoftmaxBackward>),
      method("score_rows", dispatch<ScoreRows>),
      method("pack", pack),
      method("unpack", unpack),
      {"instruction_sets", instruction_sets, METH_NOARGS, "What this processor can run, best first."},
      {},
  };
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "socrates_kernels.cpu", nullptr, 0, methods, {}, {}, {}, {}};
  pthread_atfork(nullptr, nullptr, [] { forked = true, new (&committing) std::mutex; });
  return PyModuleDef_Init(&definition);
}
