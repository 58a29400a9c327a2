// C++ ops for the tests, written as a user would write them.
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

namespace {
int64_t calls = 0;
at::Tensor kept;

at::Tensor mul4(const at::Tensor& x) {
  ++calls;
  return x.mul(4);
}

at::Tensor affine(const at::Tensor& x, const std::optional<at::Tensor>& bias, double scale,
                  int64_t shift, bool negate, std::optional<int64_t> extra) {
  at::Tensor y = x.mul(negate ? -scale : scale).add(shift + extra.value_or(0));
  return bias ? y.add(*bias) : y;
}

std::tuple<at::Tensor, at::Tensor> both(const at::Tensor& x) {
  return {x.t().contiguous().t().add(1), x.gt(0)};
}

at::Tensor positive(const at::Tensor& x) {
  TORCH_CHECK_VALUE(x.min().item<double>() > 0, "needs positive input");
  return x.clone();
}

at::Tensor keep(const at::Tensor& x) { return (kept = x).clone(); }
}  // namespace

TORCH_LIBRARY(cpp, m) {
  m.def("mul4(Tensor x) -> Tensor");
  m.def("no_fake(Tensor x) -> Tensor");
  m.def("fake_inferred(Tensor x) -> Tensor");
  m.def(
      "affine(Tensor x, Tensor? bias, float scale, int shift, bool negate, int? extra) -> Tensor");
  m.def("both(Tensor x) -> (Tensor, Tensor)");
  m.def("positive(Tensor x) -> Tensor");
  m.def("keep(Tensor x) -> Tensor");
  m.def("too_short(Tensor x) -> Tensor");
  m.def("tile(Tensor x, int[] times) -> Tensor");
  m.def("for_every_device", [](const at::Tensor& x) { return at::empty(x.sizes(), x.options()); });
  m.def("calls", [] { return calls; });
  m.def("kept", [] { return kept; });
}

TORCH_LIBRARY_IMPL(cpp, CPU, m) {
  m.impl("mul4", mul4);
  m.impl("no_fake", mul4);
  m.impl("fake_inferred", mul4);
  m.impl("affine", affine);
  m.impl("both", both);
  m.impl("positive", positive);
  m.impl("keep", keep);
  m.impl("too_short", [](const at::Tensor& x) { return x.slice(0, 1).clone(); });
  m.impl("tile", [](const at::Tensor& x, at::IntArrayRef times) { return x.repeat(times); });
}
