// The primitives that kernels are written in. A kernel includes this header and nothing else that
// knows the target, so one body serves every Arc generation. See docs/contributing/kernels.md.
#pragma once

#include XE_TARGET_HEADER

#include "xe/helpers.hpp"
