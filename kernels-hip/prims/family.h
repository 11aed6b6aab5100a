// A kernel's family: the set of features that it is built with. A call then pays for no feature
// that it does not use.
#pragma once

#include "abi.h"

namespace ox {

// A GPU kernel passes its family as this type, so no code is made for the other features. The CPU
// build passes a plain number, so its kernels share their code.
template <u32 Features>
struct Family {
    OX_FN constexpr operator u32() const { return Features; }
};

}  // namespace ox
