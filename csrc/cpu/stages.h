// The stages of a packed layer's two passes, which packed_layer.cpp runs in one launch.
#pragma once

#include "conv_params.h"

namespace dnc::cpu {

void sample_images(const Arguments& args);

// The two ways to the atoms' gradient. `narrow` lets it come from bfloat16 products.
void winograd_gradient(const BackwardParams<float>& p, bool narrow, int threads);
void fused_backward(const BackwardParams<float>& p, int threads);

namespace packed {

void pack_filters(const Arguments& args);
void convolve(const Arguments& args);
void epilogue_backward(const Arguments& args);

}  // namespace packed
}  // namespace dnc::cpu
