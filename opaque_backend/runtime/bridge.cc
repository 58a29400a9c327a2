// The bridge between a running XLA program and torch. Policy stays in Python.
//
// Every island is a custom call to `Handle`. Its last operand and last result are the token: the
// id of the running Call, or a negative number once something has failed, after which islands do
// nothing. The token orders the islands, so a Call has at most one in flight.
//
// One binary serves every torch: it uses only the stable C shim, found at run time.

#include <Python.h>
#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "direct_islands.h"
#include "dlpack_capsules.h"
#include "parking.h"
#include "xla/ffi/api/c_api.h"

namespace {

using namespace std::chrono_literals;

constexpr int32_t kIslandFailed = -1;
constexpr std::string_view kIslandAttribute = "opaque_island";
constexpr int kMaxCalls = 4096;

// Spins briefly before it sleeps, since a wake-up costs as much as ten small islands.
class Event {
 public:
  void Set() {
    std::lock_guard lock(mutex_);
    set_ = true;
    changed_.notify_one();
  }
  bool Take(std::chrono::microseconds spin, std::chrono::milliseconds timeout) {
    auto until = std::chrono::steady_clock::now() + spin;
    while (!set_ && std::chrono::steady_clock::now() < until) std::this_thread::yield();
    if (!set_) {
      std::unique_lock lock(mutex_);
      changed_.wait_for(lock, timeout, [&] { return set_.load(); });
    }
    return set_.exchange(false);
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<bool> set_{false};
};

struct Request {
  int64_t island = 0;
  std::vector<void*> buffers;  // Operands, then results.
  int32_t* token = nullptr;
  const XLA_FFI_Api* api = nullptr;
  XLA_FFI_Future* future = nullptr;
  fenv_t xla_mode;  // XLA flushes denormals to zero, and torch does not.
};

struct PythonError {
  PyObject* first = nullptr;
  void Keep() { first ? PyErr_Clear() : void(first = PyErr_GetRaisedException()); }
  PyObject* Raise() {
    PyErr_SetRaisedException(std::exchange(first, nullptr));
    return nullptr;
  }
};

struct Call {
  const Table* table;
  PyObject *islands, *state, *job, *result;
  PythonError error;
  std::thread::id caller;
  fenv_t caller_mode;
  Parking parking;
  int torch_threads;
  Request request;
  Event job_posted, caller_needed;
  std::atomic<bool> finished, interrupted;
  bool has_launcher = false;
  int64_t failed_island;
  Failure failure;
};

Call* calls[kMaxCalls];
std::atomic<int> call_count{0};
PyObject* island_error;

// Needs the GIL.
bool CallIsland(Call& call, int64_t island, const std::vector<void*>& buffers) {
  PyObject* arguments = PyTuple_New(buffers.size() + 1);
  PyTuple_SetItem(arguments, 0, Py_NewRef(call.state));
  for (size_t i = 0; i < buffers.size(); ++i) {
    PyTuple_SetItem(arguments, i + 1, PyLong_FromVoidPtr(buffers[i]));
  }
  PyObject* result = PyObject_CallObject(PyList_GetItem(call.islands, island), arguments);
  if (!result) call.error.Keep();
  Py_DECREF(arguments);
  Py_XDECREF(result);
  return result != nullptr;
}

// For as long as it lives, this thread runs torch's code rather than XLA's.
struct InTorch {
  Call& call;
  const bool on_caller = std::this_thread::get_id() == call.caller;
  explicit InTorch(Call& running) : call(running) {
    fesetenv(&call.caller_mode);
    if (on_caller) call.parking.End();
  }
  ~InTorch() {
    if (on_caller) call.parking.Begin(call.torch_threads);
    fesetenv(&call.request.xla_mode);
  }
};

void RunPython(Call& call) {
  InTorch scope(call);
  PyGILState_STATE gil = PyGILState_Ensure();
  if (call.interrupted || !CallIsland(call, call.request.island, call.request.buffers)) {
    *call.request.token = kIslandFailed;
  }
  PyGILState_Release(gil);
}

XLA_FFI_Error* Handle(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    auto* query = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start);
    query->metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                                    XLA_FFI_API_MINOR};
    query->metadata->traits = 0;
    return nullptr;
  }
  auto names = frame->attrs.names;
  const int64_t own =
      std::find_if(
          names, names + frame->attrs.size,
          [](auto* name) { return std::string_view(name->ptr, name->len) == kIslandAttribute; }) -
      names;
  if (own == frame->attrs.size) {
    XLA_FFI_Error_Create_Args refusal{
        XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr,
        "This island runs only through opaque_backend: use ob.load, or Program.as_jax.",
        XLA_FFI_Error_Code_FAILED_PRECONDITION};
    return frame->api->XLA_FFI_Error_Create(&refusal);
  }
  const int64_t island =
      *static_cast<int64_t*>(static_cast<XLA_FFI_Scalar*>(frame->attrs.attrs[own])->value);
  if (island < 0) return nullptr;  // It only claims memory: see donation.py.
  auto data = [](void* buffer) { return static_cast<XLA_FFI_Buffer*>(buffer)->data; };
  auto* token = static_cast<int32_t*>(data(frame->rets.rets[frame->rets.size - 1]));
  *token = *static_cast<int32_t*>(data(frame->args.args[frame->args.size - 1]));
  if (*token < 0 || *token >= call_count || calls[*token]->interrupted) {
    *token = *token < 0 ? *token : kIslandFailed;
    return nullptr;
  }

  Call& call = *calls[*token];
  Request& request = call.request;
  request.island = island;
  request.token = token;
  request.buffers.clear();
  for (int64_t i = 0; i + 1 < frame->args.size; ++i)
    request.buffers.push_back(data(frame->args.args[i]));
  for (int64_t i = 0; i + 1 < frame->rets.size; ++i)
    request.buffers.push_back(data(frame->rets.rets[i]));
  fegetenv(&request.xla_mode);

  if (const Direct& op = (*call.table)[request.island]; !op.name.empty()) {
    InTorch scope(call);
    if (!(op.foreign ? RunForeign(op, frame, own, call.failure)
                     : RunNative(op, request.buffers, call.failure))) {
      call.failed_island = request.island;
      *token = kIslandFailed;
    }
  } else if (std::this_thread::get_id() == call.caller) {
    RunPython(call);
  } else {
    // Blocking one of XLA's threads could starve a program that the island itself runs.
    XLA_FFI_Future_Create_Args created{XLA_FFI_Future_Create_Args_STRUCT_SIZE, nullptr, nullptr};
    if (XLA_FFI_Error* error = frame->api->XLA_FFI_Future_Create(&created)) return error;
    request.api = frame->api;
    frame->future = request.future = created.future;
    call.caller_needed.Set();
  }
  return nullptr;
}

// Starting a program blocks, so another thread does it while the caller serves the islands.
void Launch(Call* call) {
  PyGILState_Ensure();
  for (;;) {
    PyThreadState* saved = PyEval_SaveThread();
    if (call->has_launcher) {
      call->finished = true;
      call->caller_needed.Set();
    }
    while (!call->job_posted.Take(100us, 1h)) {
    }
    PyEval_RestoreThread(saved);
    call->has_launcher = true;
    call->result = PyObject_CallNoArgs(call->job);
    if (!call->result) call->error.Keep();
  }
}

void Serve(Call& call) {
  if (!call.has_launcher) std::thread(Launch, &call).detach();
  PyThreadState* saved = PyEval_SaveThread();
  call.job_posted.Set();
  for (;;) {
    if (!call.caller_needed.Take(100us, 50ms)) {
      PyEval_RestoreThread(saved);
      if (PyErr_CheckSignals()) call.error.Keep(), call.interrupted = true;
      saved = PyEval_SaveThread();
    } else if (call.finished) {
      break;
    } else {
      XLA_FFI_Future_SetAvailable_Args resume{XLA_FFI_Future_SetAvailable_Args_STRUCT_SIZE, nullptr,
                                              call.request.future};
      RunPython(call);
      // The program goes on in this thread, so the next island needs no handoff.
      call.request.api->XLA_FFI_Future_SetAvailable(&resume);
      fesetenv(&call.caller_mode);
    }
  }
  PyEval_RestoreThread(saved);
}

PyObject* Run(PyObject*, PyObject* args) {
  int id, serves, threads;
  PyObject *table, *islands, *state, *job;
  if (!PyArg_ParseTuple(args, "iOOOOpi", &id, &table, &islands, &state, &job, &serves, &threads))
    return nullptr;
  Call& call = *calls[id];
  call.table = static_cast<Table*>(PyCapsule_GetPointer(table, "table"));
  call.islands = islands, call.state = state, call.job = job;
  call.caller = std::this_thread::get_id();
  call.finished = call.interrupted = false;
  call.failed_island = -1;
  fegetenv(&call.caller_mode);
  call.parking.Begin(call.torch_threads = threads);
  if (serves) {
    Serve(call);
  } else if (!(call.result = PyObject_CallNoArgs(job))) {
    call.error.Keep();
  }
  call.parking.End();
  if (call.failed_island >= 0) {
    // Under a dispatch mode the shim leaves Python's error set, which derails the job.
    call.error.Raise(), PyErr_Clear();
    std::vector<void*> buffers;
    for (auto& buffer : call.failure.buffers) buffers.push_back(buffer.data());
    const Direct& op = (*call.table)[call.failed_island];
    if (op.foreign || CallIsland(call, call.failed_island, buffers)) {
      PyErr_Format(island_error, "%s: %s", op.name.c_str(), call.failure.message.c_str());
      call.error.Keep();
    }
    call.failure.buffers.clear();
  }
  if (!call.error.first) return call.result;
  Py_XDECREF(call.result);
  return call.error.Raise();
}

PyObject* RunParked(PyObject*, PyObject* args) {
  int threads;
  PyObject *function, *argument;
  if (!PyArg_ParseTuple(args, "iOO", &threads, &function, &argument)) return nullptr;
  Parking parking;
  parking.Begin(threads);
  PyObject* result = PyObject_CallFunctionObjArgs(function, argument, nullptr);
  parking.End();
  return result;
}

PyObject* NewCall(PyObject*, PyObject*) {
  if (call_count == kMaxCalls) {
    return PyErr_Format(island_error, "Over %d compiled calls are running at once.", kMaxCalls);
  }
  calls[call_count] = new Call();
  return PyLong_FromLong(call_count++);
}

PyObject* NewTable(PyObject*, PyObject* entries) {
  Table table(PyList_Size(entries));
  for (size_t i = 0; i < table.size(); ++i) {
    const char *name, *overload, *words;
    Py_ssize_t foreign, bytes;
    if (!PyArg_ParseTuple(PyList_GetItem(entries, i), "ssny#", &name, &overload, &foreign, &words,
                          &bytes)) {
      return nullptr;
    }
    table[i] = {name, overload, reinterpret_cast<XLA_FFI_Handler*>(foreign),
                std::vector<int64_t>(bytes / 8)};
    if (bytes) std::memcpy(table[i].words.data(), words, bytes);
  }
  return PyCapsule_New(new Table(std::move(table)), "table", [](PyObject* capsule) {
    delete static_cast<Table*>(PyCapsule_GetPointer(capsule, "table"));
  });
}

PyObject* Copy(PyObject*, PyObject* const* args, Py_ssize_t) {
  void *to = PyLong_AsVoidPtr(args[0]), *from = PyLong_AsVoidPtr(args[1]);
  if (!to || !from) return PyErr_Format(island_error, "A tensor has no data on the CPU.");
  std::memcpy(to, from, PyLong_AsSize_t(args[2]));
  Py_RETURN_NONE;
}

PyObject* ReadToken(PyObject*, PyObject* address) {
  return PyLong_FromLong(*static_cast<int32_t*>(PyLong_AsVoidPtr(address)));
}

PyObject* Connect(PyObject*, PyObject* args) {
  Py_ssize_t library;
  if (!PyArg_ParseTuple(args, "nO", &library, &island_error)) return nullptr;
  Py_INCREF(island_error);
  auto link = [&](auto& function, std::string name) {
    void* found = dlsym(reinterpret_cast<void*>(library), name.c_str());
    return function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(found);
  };
  auto find = [&](auto& function, std::string name) {
    if (link(function, "aoti_torch_" + name)) return;
    PyErr_Format(PyExc_ImportError, "torch has no aoti_torch_%s", name.c_str());
  };
  link(openmp.start, "GOMP_parallel_start"), link(openmp.end, "GOMP_parallel_end");
  link(openmp.team_size, "omp_get_num_threads");
  find(shim.from_blob, "create_tensor_from_blob"), find(shim.empty_strided, "empty_strided");
  find(shim.copy, "copy_"), find(shim.dispatch, "call_dispatcher"), find(shim.dim, "get_dim");
  find(shim.sizes, "get_sizes"), find(shim.dtype, "get_dtype"), find(shim.data, "get_data_ptr");
  find(shim.release, "delete_tensor_object");
  return PyErr_Occurred() ? nullptr
                          : PyCapsule_New(reinterpret_cast<void*>(Handle), nullptr, nullptr);
}

PyMethodDef methods[] = {
    {"connect", Connect, METH_VARARGS, nullptr},
    {"new_call", NewCall, METH_NOARGS, nullptr},
    {"new_table", NewTable, METH_O, nullptr},
    {"run", Run, METH_VARARGS, nullptr},
    {"run_parked", RunParked, METH_VARARGS, nullptr},
    {"capsule", Capsule, METH_VARARGS, nullptr},
    {"copy", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(Copy)), METH_FASTCALL, nullptr},
    {"read_token", ReadToken, METH_O, nullptr},
    {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_bridge", nullptr, -1, methods};

}  // namespace

PyMODINIT_FUNC PyInit__bridge() { return PyModule_Create(&definition); }
