// XLA FFI handlers for the tests. They know nothing of torch or of this package.
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using Input = ffi::Buffer<ffi::F32>;
using Output = ffi::ResultBuffer<ffi::F32>;

static ffi::Error Scale(Input x, double factor, Output y) {
  if (factor < 0) return ffi::Error::InvalidArgument("the factor is negative");
  for (size_t i = 0; i < x.element_count(); ++i) y->typed_data()[i] = x.typed_data()[i] * factor;
  return ffi::Error::Success();
}

static ffi::Error AddPosition(Input x, double, Output y) {
  for (size_t i = 0; i < x.element_count(); ++i) y->typed_data()[i] = x.typed_data()[i] + i;
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(scale, Scale,
                              ffi::Ffi::Bind().Arg<Input>().Attr<double>("factor").Ret<Input>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(add_position, AddPosition,
                              ffi::Ffi::Bind().Arg<Input>().Attr<double>("factor").Ret<Input>());
