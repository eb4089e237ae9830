// The Python binding. It asks tensors for their addresses and strides through Python, so it links
// no libtorch. bardist/_ops checks everything first.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cmath>
#include <optional>
#include <string>
#include <tuple>
#include <utility>

#include "core/targets.h"

namespace py = pybind11;
using namespace py::literals;

// A Python string that is made once. Making one for each lookup, as pybind11 does for keyword
// arguments, would take longer than a row's kernel.
#define NAME(text)                                                   \
  [] {                                                               \
    static const py::handle name = PyUnicode_InternFromString(text); \
    return name;                                                     \
  }()

namespace bardist {
namespace {

const std::vector<InstructionSet> kInstructionSets = list_instruction_sets();
std::vector<std::pair<py::handle, Dtype>> torch_dtypes;  // filled on import

py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

#define ATTRIBUTE(object, text) checked(PyObject_GetAttr((object).ptr(), NAME(text).ptr()))
#define ITEM(object, text) checked(PyObject_GetItem((object).ptr(), NAME(text).ptr()))
#define CALL(object, text) checked(PyObject_CallMethodNoArgs((object).ptr(), NAME(text).ptr()))

// `sizes[-count]` of a tuple of integers, or `fallback` if it is too short.
int64_t from_end(py::handle sizes, Py_ssize_t count, int64_t fallback) {
  const Py_ssize_t index = PyTuple_Size(sizes.ptr()) - count;
  return index < 0 ? fallback : PyLong_AsLongLong(PyTuple_GetItem(sizes.ptr(), index));
}

void* get_address(py::handle tensor) {
  return tensor.is_none() ? nullptr : PyLong_AsVoidPtr(CALL(tensor, "data_ptr").ptr());
}

Dtype get_dtype(py::handle tensor) {
  const py::object torch_dtype = ATTRIBUTE(tensor, "dtype");
  for (const auto& [known, dtype] : torch_dtypes) {
    if (torch_dtype.is(known)) return dtype;
  }
  throw py::type_error("the kernels do not take this dtype");
}

// From `[rows, n]` or `[n]`; without columns, from `[rows]` or a scalar. None has no data.
Matrix make_matrix(py::handle tensor, bool has_columns = true) {
  if (tensor.is_none()) return {};
  const py::object strides = CALL(tensor, "stride");
  Matrix matrix{get_address(tensor), get_dtype(tensor)};
  matrix.row_stride = from_end(strides, has_columns ? 2 : 1, 0);
  matrix.column_stride = has_columns ? from_end(strides, 1, 0) : 0;
  return matrix;
}

// From the `Request` of bardist/_ops/request.py and the `Outputs` of bardist/_ops/launch.py.
Call read_call(const py::tuple& request, py::handle outputs) {
  // Its fields, in order. Indexing a tuple is faster than a lookup by name.
  enum { quantity, logits, borders, log_weights, temperature, tails, argument, columns, scale };
  const auto field = [&](int index) { return py::handle(request.begin()[index]); };
  if (request.size() != scale + 1) throw py::type_error("this is no request");
  const py::object shape = ATTRIBUTE(field(logits), "shape"), result = ITEM(outputs, "result");
  Call call;
  call.quantity = Quantity(ATTRIBUTE(field(quantity), "code").cast<int>());
  call.rows = from_end(shape, 2, 1);
  call.buckets = int(from_end(shape, 1, 0));
  call.columns = field(columns).cast<int64_t>();
  call.logits = make_matrix(field(logits));
  call.borders = make_matrix(field(borders));
  call.log_weights = make_matrix(field(log_weights));
  call.temperature = field(temperature).cast<double>();
  std::tie(call.lower_tail, call.upper_tail) = field(tails).cast<std::pair<bool, bool>>();
  call.argument = make_matrix(field(argument), ITEM(outputs, "has_columns").cast<bool>());
  call.result = {get_address(result), get_dtype(result), call.columns, 1};
  call.scale = field(scale).cast<double>();
  call.accumulate = ITEM(outputs, "accumulate").cast<bool>();
  call.fills_result = ITEM(outputs, "fills_result").cast<bool>();

  call.grad_logits = get_address(ITEM(outputs, "grad_logits"));
  call.grad_argument = get_address(ITEM(outputs, "grad_argument"));
  return call;
}

void run_on_cpu(const py::tuple& request, py::handle outputs, int instruction_set, int threads) {
  const Call call = read_call(request, outputs);
  const py::gil_scoped_release release;
  kInstructionSets.at(instruction_set).run(call, {.thread_count = threads});
}

#ifdef BARDIST_CUDA_ARCHITECTURES
// A call's workspace. torch's allocator reuses its memory only in the order of the stream.
struct Workspace {
  py::handle logits;
  py::object tensor = {};

  static void* allocate(void* workspace, size_t bytes) {
    const py::gil_scoped_acquire acquire;
    auto& [logits, tensor] = *static_cast<Workspace*>(workspace);
    const size_t items = bytes / ATTRIBUTE(logits, "itemsize").cast<size_t>();
    tensor = ATTRIBUTE(logits, "new_empty")(items);
    return get_address(tensor);
  }
};

void run_on_cuda(const py::tuple& request, py::handle outputs, int device, uintptr_t stream) {
  const Call call = read_call(request, outputs);
  Workspace workspace{request.begin()[1]};
  const py::gil_scoped_release release;
  cuda::run(call, {.device = device,
                   .stream = reinterpret_cast<void*>(stream),
                   .allocate = Workspace::allocate,
                   .allocator = &workspace});
}

std::optional<std::string> why_cuda_is_unusable(int device) {
  const char* reason = cuda::find_unusable_reason(device);
  return reason ? std::optional<std::string>(reason) : std::nullopt;
}
#else
std::string why_cuda_is_unusable(int) { return "this build has no CUDA kernels"; }
#endif

template <class T>
bool are_sorted_and_finite(const T* border, int64_t rows, int64_t count) {
  for (int64_t row = 0; row < rows; ++row, border += count) {
    int unsorted = 0;
    for (int64_t i = 1; i < count; ++i) unsorted |= !(border[i - 1] <= border[i]);
    if (unsorted || !std::isfinite(double(border[count - 1]) - border[0])) return false;
  }
  return true;
}

// Calls `callback(data, rows, count)` for a contiguous tensor of borders on the CPU.
template <class Callback>
bool dispatch_border_rows(py::handle borders, Callback callback) {
  const int64_t count = from_end(ATTRIBUTE(borders, "shape"), 1, 1);
  const int64_t rows = py::cast<int64_t>(CALL(borders, "numel")) / count;
  const void* const data = get_address(borders);
  return get_dtype(borders) == Dtype::float64
             ? callback(static_cast<const double*>(data), rows, count)
             : callback(static_cast<const float*>(data), rows, count);
}

bool borders_are_valid(py::handle borders) {
  return dispatch_border_rows(borders, [](auto... rows) { return are_sorted_and_finite(rows...); });
}

template <class T>
bool repeats(const T* border, int64_t rows, int64_t count, int times) {
  int has_repeat = 0;
  for (int64_t row = 0; row < rows && !has_repeat; ++row, border += count) {
    for (int64_t i = times; i < count; ++i) has_repeat |= !(border[i - times] < border[i]);
  }
  return has_repeat;
}

// Whether some row has so many point masses at one position.
bool has_point_masses(py::handle borders, int times) {
  return dispatch_border_rows(borders, [=](const auto* data, int64_t rows, int64_t count) {
    return repeats(data, rows, count, times);
  });
}

py::list list_quantities() {
  py::list table;
#define BARDIST_EXPORT(name, op, results, gradient, ...)                                \
  table.append(py::dict("name"_a = #name, "code"_a = int(Quantity::name), "op"_a = #op, \
                        "results"_a = results, "gradient"_a = #gradient));
  BARDIST_QUANTITIES(BARDIST_EXPORT)
#undef BARDIST_EXPORT
  return table;
}

}  // namespace
}  // namespace bardist

PYBIND11_MODULE(_C, module) {
  using namespace bardist;
  const py::module_ torch = py::module_::import("torch");
  const auto dtype = [&](const char* name) { return py::object(torch.attr(name)).release(); };
  torch_dtypes = {{dtype("float32"), Dtype::float32},
                  {dtype("float64"), Dtype::float64},
                  {dtype("float16"), Dtype::float16},
                  {dtype("bfloat16"), Dtype::bfloat16},
                  {dtype("int64"), Dtype::int64}};

  py::list instruction_sets;
  for (const InstructionSet& set : kInstructionSets) instruction_sets.append(set.name);
  module.attr("INSTRUCTION_SETS") = instruction_sets;
  module.attr("QUANTITIES") = list_quantities();
  module.attr("MAX_BUCKETS") = kMaxBuckets;

  module.def("borders_are_valid", borders_are_valid);
  module.def("has_point_masses", has_point_masses);
  module.def("prefer_huge_pages", [](py::handle tensor, size_t bytes) {
    prefer_huge_pages(get_address(tensor), bytes);
  });
  module.def("run_on_cpu", run_on_cpu);
  module.def("why_cuda_is_unusable", why_cuda_is_unusable);
#ifdef BARDIST_CUDA_ARCHITECTURES
  module.def("run_on_cuda", run_on_cuda);
  module.attr("CUDA_ARCHITECTURES") = BARDIST_CUDA_ARCHITECTURES;
#else
  module.attr("CUDA_ARCHITECTURES") = "";
#endif
}
