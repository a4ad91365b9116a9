// The fused activations and their derivatives, with PyTorch's results at kinks and for NaN.
#pragma once

#include "math/common.h"

namespace fusedbn {

// extensions/activations.py has the same numbers. The first three get kernels of their own.
enum ActivationKind {
  kIdentity,
  kRelu,
  kSilu,
  kRelu6,
  kLeakyRelu,
  kHardswish,
  kGelu,
  kElu,
  kMish,
  kGeluTanh
};
constexpr int kAnyActivation = -1;

struct Activation {
  int kind = kIdentity;
  double parameter = 0;  // the slope or alpha
};

template <class T>
FUSEDBN_INLINE Real<T> sigmoid(Real<T> z) {
#ifdef __CUDACC__
  // Wrong by some float32 ulp, a thousandth of what rounding to 16 bits costs.
  if constexpr (sizeof(T) == 2) return __fdividef(1.0f, 1.0f + __expf(-z));
#endif
  return 1 / (1 + exp(-z));
}

// tanh(log(1 + e^z)), from one exponential.
template <class R>
FUSEDBN_INLINE R tanh_softplus(R z) {
  const R power = exp(z > 30 ? R(30) : z), grown = power * (power + 2);
  return grown / (grown + 2);
}

template <class R>
FUSEDBN_INLINE R normal_cdf(R z) {
  return R(0.5) * (1 + erf(z * R(0.70710678118654752440)));
}

constexpr double kGeluLinear = 1.5957691216057307118, kGeluCubic = 0.044715 * kGeluLinear;

template <class T, int Kind, class R = Real<T>>
FUSEDBN_INLINE R activate(R z, const Activation& activation) {
  if constexpr (Kind == kIdentity) return z;
  if constexpr (Kind == kRelu) return z <= 0 ? R(0) : z;
  if constexpr (Kind == kSilu) return z * sigmoid<T>(z);
  switch (activation.kind) {
    case kRelu6:
      return clamp(z, R(0), R(6));
    case kLeakyRelu:
      return z > 0 ? z : z * R(activation.parameter);
    case kHardswish:
      return z * clamp(z + 3, R(0), R(6)) * R(1.0 / 6);
    case kGelu:
      return z * normal_cdf(z);
    case kElu:
      return z > 0 ? z : R(activation.parameter) * expm1(z);
    case kMish:
      return z * tanh_softplus(z);
    default:
      return z * sigmoid<T>(z * fma(R(kGeluCubic) * z, z, R(kGeluLinear)));
  }
}

// The gradient before the activation, from the gradient g after it.
template <class T, int Kind, class R = Real<T>>
FUSEDBN_INLINE R gate(R g, R z, const Activation& activation) {
  if constexpr (Kind == kIdentity) return g;
  if constexpr (Kind == kRelu) return z <= 0 ? R(0) : g;
  if constexpr (Kind == kSilu) {
    const R s = sigmoid<T>(z);
    return g * s * fma(z, 1 - s, R(1));
  }
  switch (activation.kind) {
    case kRelu6:
      return z <= 0 || z >= 6 ? R(0) : g;
    case kLeakyRelu:
      return z > 0 ? g : g * R(activation.parameter);
    case kHardswish:
      return z <= -3 ? R(0) : z < 3 ? g * fma(z, R(1.0 / 3), R(0.5)) : g;
    case kGelu:
      return g * (normal_cdf(z) + z * exp(R(-0.5) * z * z) * R(0.39894228040143267794));
    case kElu:
      return z <= 0 ? g * R(activation.parameter) * exp(z) : g;
    case kMish: {
      const R t = tanh_softplus(z);
      return g * (t + z * sigmoid<T>(z) * (1 - t * t));
    }
    default: {
      const R s = sigmoid<T>(z * fma(R(kGeluCubic) * z, z, R(kGeluLinear)));
      return g * (s + z * s * (1 - s) * fma(R(3 * kGeluCubic) * z, z, R(kGeluLinear)));
    }
  }
}

}  // namespace fusedbn
