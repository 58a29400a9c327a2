// Part of the bridge: runs the islands that need no Python.

#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

#include "xla/ffi/api/c_api.h"

namespace {

using Words = const int64_t*;

// A foreign FFI handler, or else an op of the dispatcher.
struct Direct {
  std::string name, overload;
  XLA_FFI_Handler* foreign = nullptr;
  std::vector<int64_t> words;  // The layout is in direct.py.
};
using Table = std::vector<Direct>;

struct Failure {
  std::string message;
  std::vector<std::vector<char>> buffers;
};

struct Shim {
  int32_t (*from_blob)(void*, int64_t, Words, Words, int64_t, int32_t, int32_t, int32_t, void**);
  int32_t (*empty_strided)(int64_t, Words, Words, int32_t, int32_t, int32_t, void**);
  int32_t (*copy)(void*, void*, int32_t);
  int32_t (*dispatch)(const char*, const char*, uint64_t*);
  int32_t (*dim)(void*, int64_t*);
  int32_t (*sizes)(void*, int64_t**);
  int32_t (*dtype)(void*, int32_t*);
  int32_t (*data)(void*, void**);
  int32_t (*release)(void*);
} shim;

struct TensorWords {
  int64_t dtype, bytes, rank;
  Words sizes, strides;
  explicit TensorWords(Words& at) : dtype(at[0]), bytes(at[1]), rank(at[2]), sizes(at + 3) {
    strides = sizes + rank;
    at = strides + rank;
  }
  void* Borrow(void* data) const {
    void* tensor = nullptr;
    shim.from_blob(data, rank, sizes, strides, 0, dtype, 0, -1, &tensor);
    return tensor;
  }
  void* Copy(void* data) const {
    void *tensor = nullptr, *storage = nullptr;
    if (shim.empty_strided(rank, sizes, strides, dtype, 0, -1, &tensor)) return nullptr;
    if (bytes && !shim.data(tensor, &storage)) std::memcpy(storage, data, bytes);
    return tensor;
  }
  bool Store(void* tensor, void* data) const {
    int64_t actual_rank, *actual_sizes;
    int32_t actual_dtype;
    if (shim.dim(tensor, &actual_rank) || shim.sizes(tensor, &actual_sizes) ||
        shim.dtype(tensor, &actual_dtype) || actual_rank != rank || actual_dtype != dtype ||
        !std::equal(sizes, sizes + rank, actual_sizes)) {
      return false;
    }
    void* destination = Borrow(data);
    bool stored = destination && !shim.copy(destination, tensor, 0);
    shim.release(destination);
    return stored;
  }
};

bool RunNative(const Direct& op, const std::vector<void*>& buffers, Failure& failure) {
  Words at = op.words.data();
  const int64_t borrows = *at++, operands = *at++, arguments = *at++;
  std::vector<TensorWords> types;
  for (size_t i = 0; i < buffers.size(); ++i) types.emplace_back(at);
  std::vector<uint64_t> stack(std::max<size_t>(arguments, buffers.size()));
  bool ok = true;
  for (int64_t i = 0; i < arguments; ++i, at += 3) {
    const int64_t is_tensor = at[0], is_boxed = at[1];
    uint64_t word = at[2];
    if (is_tensor) {
      void* data = buffers[word];
      word =
          reinterpret_cast<uint64_t>(borrows ? types[word].Borrow(data) : types[word].Copy(data));
      ok = ok && word;
    }
    stack[i] = is_boxed ? reinterpret_cast<uint64_t>(new uint64_t(word)) : word;
  }
  // The dispatcher takes over the arguments, and leaves the results in their place.
  const bool ran = ok && !shim.dispatch(op.name.c_str(), op.overload.c_str(), stack.data());
  for (size_t i = operands; ran && i < buffers.size(); ++i) {
    void* result = reinterpret_cast<void*>(stack[i - operands]);
    ok = ok && types[i].Store(result, buffers[i]);
    shim.release(result);
  }
  if (ran && ok) return true;
  // The shim swallows the exception, so Python will repeat the call to raise it.
  for (size_t i = 0; i < buffers.size(); ++i) {
    const char* data = static_cast<char*>(buffers[i]);
    failure.buffers.emplace_back(data, data + types[i].bytes);
  }
  failure.message = "its C++ kernel failed, and then succeeded when asked for the error";
  return false;
}

// Calls a handler that knows nothing of the token and the island's number.
bool RunForeign(const Direct& op, XLA_FFI_CallFrame* frame, int64_t own_attribute, Failure& failure) {
  XLA_FFI_CallFrame inner = *frame;
  const XLA_FFI_Attrs& all = frame->attrs;
  auto others = [&](auto* items) {
    std::vector kept(items, items + all.size);
    kept.erase(kept.begin() + own_attribute);
    return kept;
  };
  auto types = others(all.types);
  auto names = others(all.names);
  auto values = others(all.attrs);
  inner.attrs.types = types.data(), inner.attrs.names = names.data();
  inner.attrs.attrs = values.data();
  --inner.args.size, --inner.rets.size, --inner.attrs.size;
  XLA_FFI_Error* error = op.foreign(&inner);
  frame->future = inner.future;
  if (!error) return true;
  XLA_FFI_Error_GetDetails_Args details{XLA_FFI_Error_GetDetails_Args_STRUCT_SIZE, nullptr, error};
  frame->api->XLA_FFI_Error_GetDetails(&details);
  failure.message = details.message;
  XLA_FFI_Error_Destroy_Args done{XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
  frame->api->XLA_FFI_Error_Destroy(&done);
  return false;
}

}  // namespace
