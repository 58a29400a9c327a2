// Part of the bridge: shows an address to torch or XLA as a DLPack tensor.

#pragma once

#include <Python.h>

#include <cstdint>
#include <cstring>
#include <vector>

namespace {

// DLPack's DLManagedTensor, followed by its sizes and strides.
struct Managed {
  void* data;
  int32_t device_type, device_id, rank;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *sizes, *strides;
  uint64_t byte_offset;
  PyObject* owner;
  void (*deleter)(Managed*);
  std::vector<int64_t> words;
};

void Release(Managed* tensor) {
  if (tensor->owner && Py_IsInitialized()) {
    PyGILState_STATE gil = PyGILState_Ensure();
    Py_DECREF(tensor->owner);
    PyGILState_Release(gil);
  }
  delete tensor;
}

PyObject* Capsule(PyObject*, PyObject* args) {
  Py_ssize_t address, bytes;
  const char* layout;
  PyObject* owner = nullptr;
  if (!PyArg_ParseTuple(args, "ny#|O", &address, &layout, &bytes, &owner)) return nullptr;
  std::vector<int64_t> words(bytes / 8);
  std::memcpy(words.data(), layout, bytes);
  const int32_t rank = words.size() / 2 - 1;
  int64_t* sizes = words.data() + 2;
  auto* tensor = new Managed{reinterpret_cast<void*>(address),
                             1,
                             0,
                             rank,
                             uint8_t(words[0]),
                             uint8_t(words[1]),
                             1,
                             sizes,
                             sizes + rank,
                             0,
                             Py_XNewRef(owner),
                             Release,
                             std::move(words)};
  return PyCapsule_New(tensor, "dltensor", [](PyObject* capsule) {
    if (PyCapsule_IsValid(capsule, "dltensor")) {
      Release(static_cast<Managed*>(PyCapsule_GetPointer(capsule, "dltensor")));
    }
  });
}

}  // namespace
