// A kernel's family: the set of features that it is built with. A call then pays for no feature
// that it does not use.
#pragma once

#include "base.h"

namespace ox {

enum Feature : u32 {
    kWithLl = 1,
    kWithSimple = 2,
    kWithDirect = 4,
    kWithP2p = 8,
    // Without it, the only reductions are sums of fp32, bf16 and fp16.
    kWithAnyRedOp = 16,
    kWithAll = 31,
};

// A GPU kernel passes its family as this type, so no code is made for the other features. The CPU
// build passes a plain number, so its kernels share their code.
template <u32 Features>
struct Family {
    OX_FN constexpr operator u32() const { return Features; }
};

}  // namespace ox
