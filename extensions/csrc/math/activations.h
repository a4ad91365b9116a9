// The fused activations and their derivatives, with PyTorch's results at kinks and for NaN.
#pragma once

#include "math/common.h"

namespace fusedbn {

// fusedbn/_ops/activations.py has the same numbers. The first three get kernels of their own.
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
  kGeluTanh,
  kTanh,
  kSigmoid,
  kActivationKinds
};
constexpr int kAnyActivation = -1;
// Added to a kind, it puts the activation before the normalisation. Only the layer's kernel takes that.
constexpr int kComesFirst = 64;

// The usual ones only, since each takes seconds to compile.
constexpr bool may_come_first(int kind) {
  return kind == kRelu || kind == kLeakyRelu || kind == kSilu || kind == kGelu || kind == kMish;
}

struct Activation {
  int kind = kIdentity;
  // The slope or alpha. For a kind that is rectifiable, 1 if a ReLU follows it. For a ReLU, 1 if its result's
  // user filters the gradient.
  double parameter = 0;

  constexpr bool comes_first() const { return kind >= kComesFirst; }
  constexpr Activation in_backward() const { return kind == kRelu && parameter != 0 ? Activation{} : *this; }
};

// These keep their argument's sign, so a ReLU after them is open where that is positive.
template <int Kind>
constexpr bool kRectifiable =
    Kind == kHardswish || Kind == kGelu || Kind == kMish || Kind == kGeluTanh || Kind == kTanh;

// For 16-bit data these two are wrong by some float32 ulp, a thousandth of what rounding to 16 bits costs,
// and take subnormal numbers for zero. Each is then one instruction.
template <class T>
FUSEDBN_INLINE Real<T> exponential(Real<T> z) {
#ifdef __CUDACC__
  if constexpr (sizeof(T) == 2) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(z) : "f"(z * 1.4426950408889634f));
    return z;
  }
#endif
  return exp(z);
}

template <class T>
FUSEDBN_INLINE Real<T> quotient(Real<T> dividend, Real<T> divisor) {
#ifdef __CUDACC__
  if constexpr (sizeof(T) == 2) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(divisor));
    return dividend * divisor;
  }
#endif
  return dividend / divisor;
}

template <class T>
FUSEDBN_INLINE Real<T> sigmoid(Real<T> z) {
  return quotient<T>(1, 1 + exponential<T>(-z));
}

// t = tanh(log(1 + e^z)) from one exponential, and 1 - t.
template <class T, class R = Real<T>>
struct TanhSoftplus {
  R value, complement;

  FUSEDBN_INLINE explicit TanhSoftplus(R z) {
    const R power = exponential<T>(z > 30 ? R(30) : z), grown = power * (power + 2);
    value = quotient<T>(grown, grown + 2);
    // Only an exact division makes the difference vanish where it should.
    complement = sizeof(T) == 2 ? quotient<T>(2, grown + 2) : 1 - value;
  }
};

template <class T, class R = Real<T>>
FUSEDBN_INLINE R normal_cdf(R z) {
  if constexpr (sizeof(T) > 2) return R(0.5) * (1 + erf(z * R(0.70710678118654752440)));
  // Abramowitz and Stegun's formula 26.2.17, which is within 1e-7 and needs far fewer registers.
  const R t = quotient<T>(1, fma(R(0.2316419), R(fabs(z)), R(1)));
  const R series =
      t * (R(0.319381530) +
           t * (R(-0.356563782) + t * (R(1.781477937) + t * (R(-1.821255978) + t * R(1.330274429)))));
  const R tail = series * exponential<T>(R(-0.5) * z * z) * R(0.39894228040143267794);
  return z < 0 ? tail : 1 - tail;
}

constexpr double kGeluLinear = 1.5957691216057307118, kGeluCubic = 0.044715 * kGeluLinear;

// Whether a ReLU lets the gradient through. As in PyTorch, not where its output rounds to zero.
template <class T>
FUSEDBN_INLINE bool is_open(Real<T> z) {
  return !(z <= Real<T>(std::is_same_v<T, Half> ? 0x1p-25 : 0));
}

// Calls `use` with the kind as a constant, for each kind from `First` on. So a kind that lacks a formula
// below does not compile. The operators refuse any other number.
template <int First, class Use>
FUSEDBN_INLINE auto with_kind(int kind, const Use& use) {
  if constexpr (First + 1 < kActivationKinds) {
    if (kind != First) return with_kind<First + 1>(kind, use);
  }
  return use(std::integral_constant<int, First>());
}

template <class T, int Kind, bool MayRectify = kRectifiable<Kind>, class R = Real<T>>
FUSEDBN_INLINE R activate(R z, const Activation& activation) {
  if constexpr (Kind == kAnyActivation) {
    return with_kind<kRelu6>(activation.kind,
                             [&](auto kind) { return activate<T, kind.value>(z, activation); });
  } else if constexpr (MayRectify) {
    const R y = activate<T, Kind, false>(z, activation);
    return R(activation.parameter) != 0 && y <= 0 ? R(0) : y;
  } else if constexpr (Kind == kIdentity) {
    return z;
  } else if constexpr (Kind == kRelu) {
    return z <= 0 ? R(0) : z;
  } else if constexpr (Kind == kSilu) {
    return z * sigmoid<T>(z);
  } else if constexpr (Kind == kRelu6) {
    return clamp(z, R(0), R(6));
  } else if constexpr (Kind == kLeakyRelu) {
    return z > 0 ? z : z * R(activation.parameter);
  } else if constexpr (Kind == kHardswish) {
    return z * clamp(z + 3, R(0), R(6)) * R(1.0 / 6);
  } else if constexpr (Kind == kGelu) {
    return z * normal_cdf<T>(z);
  } else if constexpr (Kind == kElu) {
    return z > 0 ? z : R(activation.parameter) * expm1(z);
  } else if constexpr (Kind == kMish) {
    return z * TanhSoftplus<T>(z).value;
  } else if constexpr (Kind == kTanh) {
    return tanh(z);
  } else if constexpr (Kind == kSigmoid) {
    return sigmoid<T>(z);
  } else {
    static_assert(Kind == kGeluTanh, "this activation has no formula");
    return z * sigmoid<T>(z * fma(R(kGeluCubic) * z, z, R(kGeluLinear)));
  }
}

// The gradient before the activation, from the gradient g after it.
template <class T, int Kind, bool MayRectify = kRectifiable<Kind>, class R = Real<T>>
FUSEDBN_INLINE R through_activation(R g, R z, const Activation& activation) {
  if constexpr (Kind == kAnyActivation) {
    return with_kind<kRelu6>(activation.kind,
                             [&](auto kind) { return through_activation<T, kind.value>(g, z, activation); });
  } else if constexpr (MayRectify) {
    return through_activation<T, Kind, false>(R(activation.parameter) != 0 && !is_open<T>(z) ? R(0) : g, z,
                                              activation);
  } else if constexpr (Kind == kIdentity) {
    return g;
  } else if constexpr (Kind == kRelu) {
    return is_open<T>(z) ? g : R(0);
  } else if constexpr (Kind == kSilu) {
    const R s = sigmoid<T>(z);
    return g * s * fma(z, 1 - s, R(1));
  } else if constexpr (Kind == kRelu6) {
    return z <= 0 || z >= 6 ? R(0) : g;
  } else if constexpr (Kind == kLeakyRelu) {
    return z > 0 ? g : g * R(activation.parameter);
  } else if constexpr (Kind == kHardswish) {
    return z <= -3 ? R(0) : z < 3 ? g * fma(z, R(1.0 / 3), R(0.5)) : g;
  } else if constexpr (Kind == kGelu) {
    return g * (normal_cdf<T>(z) + z * exponential<T>(R(-0.5) * z * z) * R(0.39894228040143267794));
  } else if constexpr (Kind == kElu) {
    return z <= 0 ? g * R(activation.parameter) * exponential<T>(z) : g;
  } else if constexpr (Kind == kMish) {
    const TanhSoftplus<T> t(z);
    return g * (t.value + z * sigmoid<T>(z) * t.complement * (1 + t.value));
  } else if constexpr (Kind == kTanh || Kind == kSigmoid) {
    // Both derivatives are even. On the side where the exponential is small, nothing cancels or overflows.
    constexpr R kStretch = Kind == kTanh ? 2 : 1;
    const R power = exponential<T>(-kStretch * R(fabs(z)));
    return g * quotient<T>(kStretch * kStretch * power, (1 + power) * (1 + power));
  } else {
    static_assert(Kind == kGeluTanh, "this activation has no derivative");
    const R s = sigmoid<T>(z * fma(R(kGeluCubic) * z, z, R(kGeluLinear)));
    return g * (s + z * s * (1 - s) * fma(R(3 * kGeluCubic) * z, z, R(kGeluLinear)));
  }
}

}  // namespace fusedbn
