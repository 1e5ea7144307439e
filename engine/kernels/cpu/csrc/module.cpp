// The Python module, built once for each instruction set. It knows nothing of torch: tensors arrive as addresses, and
// records as bytes with their fields in order. The caller vouches for sizes; indices are checked here.
#include <Python.h>

#include <tuple>

#include "attention.h"
#include "conv.h"
#include "experts.h"
#include "gated_norm.h"
#include "int4.h"
#include "linear.h"
#include "lora.h"
#include "mla.h"
#include "pack.h"
#include "routing.h"
#include "sampling.h"
#include "scan.h"

namespace {

char* record_from(PyObject* object) {
  return PyByteArray_Check(object) ? PyByteArray_AsString(object) : PyBytes_AsString(object);
}

template <class Value>
Value from_python(PyObject* object) {
  if constexpr (std::is_same_v<Value, Pool*>) return static_cast<Pool*>(PyCapsule_GetPointer(object, "pool"));
  else if constexpr (std::is_floating_point_v<Value>) return PyFloat_AsDouble(object);
  else if constexpr (std::is_integral_v<Value>) return PyLong_AsLongLong(object);
  else if constexpr (std::is_class_v<std::remove_pointer_t<Value>>) return reinterpret_cast<Value>(record_from(object));
  else return static_cast<Value>(PyLong_AsVoidPtr(object));
}

template <class Action>
PyObject* raising(Action action) {
  try {
    return action();
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const std::out_of_range& error) {
    return PyErr_Format(PyExc_IndexError, "%s", error.what());
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
}

template <class... Values, size_t... Position>
std::tuple<Values...> from_python(PyObject* const* arguments, std::index_sequence<Position...>) {
  return {from_python<Values>(arguments[Position])...};
}

template <class... Values>
PyObject* call_without_gil(void (*kernel)(Values...), PyObject* const* arguments, Py_ssize_t count) {
  if (count != sizeof...(Values)) return PyErr_Format(PyExc_TypeError, "expected %zu arguments", sizeof...(Values));
  auto values = from_python<Values...>(arguments, std::index_sequence_for<Values...>());
  if (PyErr_Occurred()) return nullptr;
  std::exception_ptr failure;
  PyThreadState* state = PyEval_SaveThread();
  try {
    std::apply(kernel, values);
  } catch (...) {
    failure = std::current_exception();
  }
  PyEval_RestoreThread(state);
  return raising([&]() -> PyObject* {
    if (failure) std::rethrow_exception(failure);
    Py_RETURN_NONE;
  });
}

template <auto kernel>
PyMethodDef method(const char* name) {
  auto call = +[](PyObject*, PyObject* const* arguments, Py_ssize_t count) {
    return call_without_gil(kernel, arguments, count);
  };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call)), METH_FASTCALL, nullptr};
}

PyObject* new_pool(PyObject*, PyObject* size) {
  Index threads = from_python<Index>(size);
  if (PyErr_Occurred()) return nullptr;
  return raising([=] {
    return PyCapsule_New(new Pool(threads), "pool", [](PyObject* pool) { delete from_python<Pool*>(pool); });
  });
}

// The features that choose a level, of those that this CPU and its operating system support.
PyObject* cpu_features(PyObject*, PyObject*) {
  std::string found;
#if defined(__x86_64__)
#define NOTE(feature) found += __builtin_cpu_supports(feature) ? feature " " : ""
  NOTE("avx2"), NOTE("fma"), NOTE("avx512f"), NOTE("avx512bw"), NOTE("avx512dq"), NOTE("avx512vl");
  NOTE("avx512vnni"), NOTE("avx512bf16");
  if (__builtin_cpu_is("amd")) found += "amd";
#endif
  return PyUnicode_FromString(found.c_str());
}

#define FORMAT_METHODS(Format, name)                                        \
  method<pack<Format>>("pack_" name), method<embed<Format>>("embed_" name), \
      method<linear<Format>>("linear_" name), method<moe<Format>>("moe_" name)

PyMethodDef methods[] = {
    {"cpu_features", cpu_features, METH_NOARGS, nullptr},
    {"new_pool", new_pool, METH_O, nullptr},
    FORMAT_METHODS(Bfloat16, "bfloat16"),
    FORMAT_METHODS(Int8, "int8"),
    FORMAT_METHODS(GroupedInt8, "grouped_int8"),
    FORMAT_METHODS(Fp8, "fp8"),
    FORMAT_METHODS(Int4, "int4"),
    method<sum_input_shares>("sum_input_shares"),
    method<quantize_int4>("quantize_int4"),
    method<route>("route"),
    method<rms_norm>("rms_norm"),
    method<layer_norm>("layer_norm"),
    method<sum_squares>("sum_squares"),
    method<split_rms_norm>("split_rms_norm"),
    method<add>("add"),
    method<multiply>("multiply"),
    method<soft_cap>("soft_cap"),
    method<copy_columns>("copy_columns"),
    method<attention>("attention"),
    method<causal_conv>("causal_conv"),
    method<scan<true>>("delta_rule"),
    method<scan<false>>("mamba2"),
    method<gated_norm>("gated_norm"),
    method<mla>("mla"),
    method<lora::add>("add_lora"),
    method<lora::activate>("activate"),
    method<log_softmax>("log_softmax"),
    method<sample>("sample"),
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tailrace_kernels", nullptr, 0, methods};

}  // namespace

PyMODINIT_FUNC MODULE_INIT() { return PyModuleDef_Init(&definition); }
